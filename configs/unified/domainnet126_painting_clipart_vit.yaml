# Not yet run.
extends: [unified/domainnet126_painting_clipart, common/unified_vit]
