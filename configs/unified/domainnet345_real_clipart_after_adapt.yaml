# Not yet run. Train adapt/domainnet345_real_clipart first.
extends: [adapt/domainnet345_real_clipart, common/finetune_large]
init: runs/adapt/domainnet345_real_clipart
