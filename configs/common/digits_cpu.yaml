# Digits on two CPU cores: a small network from scratch, with slight affine jitter.
backbone: small
batch_size: 32
steps: 1500
eval_every: 300
data: {image_size: 32, source_validation: 0.05}
optim: {lr: 0.002, warmup_steps: 50}
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.2, shear: 10}
concept_uda: {lambda_d: 0.3, tau: 0.6, randint: 0.25, lambda_swap: 1}
