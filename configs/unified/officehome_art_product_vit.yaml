# Not yet run.
extends: [unified/officehome_art_product, common/unified_vit]
