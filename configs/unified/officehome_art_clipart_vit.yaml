# Not yet run.
extends: [unified/officehome_art_clipart, common/unified_vit]
