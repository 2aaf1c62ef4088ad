# `adapt` for fine classes, such as species: a larger backbone, on the middle of the image.
extends: adapt
backbone: facebook/dinov2-base
steps: 800
eval_every: 800
data: {image_size: 224}
views:
  eval: {squash: false, crop_fraction: 0.875}
