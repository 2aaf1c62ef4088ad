# Not yet run.
extends: [unified/domainnet126_real_clipart, common/unified_vit]
