# The settings of `unified` for every photo task. Recipes add a backbone, a size and a length.
method: unified
select: last
views:
  train: {squash: true, crop_fraction: 0.875, random_crop: true, flip: 0.5}
  strong:
    {squash: true, crop_fraction: 0.875, random_crop: true, flip: 0.5, rotate: 15, translate: 0.08, zoom: 0.25, shear: 12,
     jitter: 0.5, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, greyscale: 0.2, convolve: 0.6, erase: 0.4}
  eval: {squash: true, crop_fraction: 0.875}
network: {instance_norm: true}
unified: {ramp: 0.4}
optim: {lr: 0.002, backbone_lr_scale: 0.25, warmup_steps: 10}
