# Not yet run.
extends: [unified/officehome_real_product, common/unified_vit]
