# Not yet run. Train adapt/officehome_art_clipart first.
extends: [adapt/officehome_art_clipart, common/finetune_large]
init: runs/adapt/officehome_art_clipart
