# Not yet run.
extends: [unified/domainnet345_painting_clipart, common/unified_vit]
