# Paper 2's photo tasks.
extends: common/paper2
backbone: resnet34.tv_in1k
data: {image_size: 224}
views:
  train: {squash: true, crop_fraction: 0.875, random_crop: true, flip: 0.5}
  strong: {scale: [0.08, 1.0], flip: 0.5, jitter: 0.8, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, greyscale: 0.2, blur: 0.5}
  eval: {squash: true}
rce: {omega_1: 0.8, omega_2: 0.2, beta: 0.5}
