# Not yet run.
extends: [unified/domainnet345_sketch_painting, common/unified_vit]
