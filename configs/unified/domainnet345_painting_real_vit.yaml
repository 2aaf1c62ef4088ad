# Not yet run.
extends: [unified/domainnet345_painting_real, common/unified_vit]
