# The settings of `unified` for every digit task, on two CPU cores.
method: unified
backbone: compact
batch_size: 32
steps: 4000
eval_every: 1000
checkpoint_every: 1000
data: {image_size: 32}
network: {instance_norm: true}
unified: {lambda_d: 0.3}
optim: {name: adamw, lr: 0.003, weight_decay: 0.1, warmup_steps: 50}
views:
  train: {rotate: 5, translate: 0.04, zoom: 0.1}
  strong: {rotate: 12, translate: 0.1, zoom: 0.35, shear: 12, blur: 0.2, blur_sigma: [0.3, 1.2], convolve: 0.7, noise: 0.8, erase: 0.4}
