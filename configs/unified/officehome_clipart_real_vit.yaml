# Not yet run.
extends: [unified/officehome_clipart_real, common/unified_vit]
