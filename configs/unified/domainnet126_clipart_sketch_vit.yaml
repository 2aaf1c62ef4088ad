# Not yet run.
extends: [unified/domainnet126_clipart_sketch, common/unified_vit]
