# Paper 2's protocol for digits, shortened for two CPU cores.
extends: common/paper2_digits
steps: 600
eval_every: 200
patience: 0
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.2, shear: 10}
