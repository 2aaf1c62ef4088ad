# scikit-learn's handwritten digits, adapted to other digits of that set blended over photos. Needs no download.
extends: common/digits_cpu
method: concept_uda
data: {source: "demo:source", target: "demo:target", test: "demo:test"}
