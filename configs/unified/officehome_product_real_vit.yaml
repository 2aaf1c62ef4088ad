# Not yet run.
extends: [unified/officehome_product_real, common/unified_vit]
