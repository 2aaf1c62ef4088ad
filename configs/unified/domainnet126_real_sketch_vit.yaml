# Not yet run.
extends: [unified/domainnet126_real_sketch, common/unified_vit]
