extends: rce/photo_sketch_cpu
method: source_target
