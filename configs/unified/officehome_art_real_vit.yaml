# Not yet run.
extends: [unified/officehome_art_real, common/unified_vit]
