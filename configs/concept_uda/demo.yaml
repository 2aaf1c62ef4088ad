# The demo for every method but `unified`.
extends: common/digits_cpu
method: concept_uda
data: {source: "demo:source", target: "demo:target", test: "demo:test"}
