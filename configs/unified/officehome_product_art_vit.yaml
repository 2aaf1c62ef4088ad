# Not yet run.
extends: [unified/officehome_product_art, common/unified_vit]
