# Not yet run.
extends: [unified/domainnet126_painting_real, common/unified_vit]
