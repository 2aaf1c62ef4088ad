# Not yet run.
extends: [unified/officehome_clipart_product, common/unified_vit]
