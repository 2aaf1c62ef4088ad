# Not yet run.
extends: [unified/officehome_clipart_art, common/unified_vit]
