# Not yet run.
extends: [unified/domainnet345_real_clipart, common/unified_vit]
