# Digits on two CPU cores: a small network from scratch, with slight affine jitter.
backbone: small
batch_size: 32
steps: 3000
data:
  image_size: 32
optim: {lr: 0.002, warmup_steps: 50}
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.2, shear: 10}
