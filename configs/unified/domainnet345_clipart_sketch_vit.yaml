# Not yet run.
extends: [unified/domainnet345_clipart_sketch, common/unified_vit]
