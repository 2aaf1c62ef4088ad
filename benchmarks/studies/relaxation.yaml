# Relaxed against uniform alignment, when the target's first class is ten times as common as its last.
columns:
  Accuracy %: target.accuracy
  Mean class accuracy %: target.mean_class_accuracy
  Error of concept shares, % points: target.concept_share_error
rows:
  - name: Relaxed (tau 0.6)
    recipe: concept_uda/mnist_usps_cpu
    seeds: [0, 1, 2]
    settings: {data.skew: 10, steps: 1000, eval_every: 1000}
  - name: Uniform (tau ln 2)
    recipe: concept_uda/mnist_usps_cpu
    seeds: [0, 1, 2]
    settings: {data.skew: 10, steps: 1000, eval_every: 1000, concept_uda.alignment: uniform}
