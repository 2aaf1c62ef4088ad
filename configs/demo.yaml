# scikit-learn's handwritten digits, adapted to other digits of that set blended over photos. Needs no download.
extends: common/unified_digits
steps: 1000
eval_every: 250
data: {source: "demo:source", target: "demo:target", test: "demo:test"}
