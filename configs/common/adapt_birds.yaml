# `adapt` for fine classes, such as species: a larger backbone, on the middle of the image.
extends: adapt
backbone: facebook/dinov2-base
data: {image_size: 224}
views:
  eval: {squash: false, crop_fraction: 0.875}
