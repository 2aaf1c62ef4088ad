# Not yet run.
extends: [unified/officehome_product_clipart, common/unified_vit]
