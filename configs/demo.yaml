# scikit-learn's handwritten digits, adapted to other digits of that set blended over photos. Needs no download.
extends: common/unified_digits
steps: 800
eval_every: 200
data: {source: "demo:source", target: "demo:target", test: "demo:test", source_validation: 0.05}
