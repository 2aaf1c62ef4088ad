# Not yet run.
extends: [unified/domainnet126_sketch_painting, common/unified_vit]
