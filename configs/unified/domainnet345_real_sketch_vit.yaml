# Not yet run.
extends: [unified/domainnet345_real_sketch, common/unified_vit]
