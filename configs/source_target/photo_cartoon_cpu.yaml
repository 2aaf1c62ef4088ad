extends: rce/photo_cartoon_cpu
method: source_target
