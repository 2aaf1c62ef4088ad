# Paper 2's Table 7: the weight of grounding. The first two rows share their runs with paper2_ablation.
# The first also lacks the fidelity loss.
recipe: common/paper2_photos_cpu
seeds: [0, 1, 2]
settings: {task: photo_sketch, rce.ccl: false}
columns:
  Accuracy %: target.accuracy
  Prototype distance: target.prototype_distance
rows:
  - {name: No PCG, settings: {rce.pcg: false}}
  - {name: Weight 0.1}
  - {name: Weight 1, settings: {rce.lambda_grounding: 1}}
