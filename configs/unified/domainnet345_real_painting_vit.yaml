# Not yet run.
extends: [unified/domainnet345_real_painting, common/unified_vit]
