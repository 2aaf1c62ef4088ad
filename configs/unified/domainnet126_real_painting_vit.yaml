# Not yet run.
extends: [unified/domainnet126_real_painting, common/unified_vit]
