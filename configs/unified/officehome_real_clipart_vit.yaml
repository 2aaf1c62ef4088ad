# Not yet run.
extends: [unified/officehome_real_clipart, common/unified_vit]
