extends: rce/mnist_usps
steps: 1000
eval_every: 250
patience: 0
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.2, shear: 10}
