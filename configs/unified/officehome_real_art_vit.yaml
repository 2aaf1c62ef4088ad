# Not yet run.
extends: [unified/officehome_real_art, common/unified_vit]
