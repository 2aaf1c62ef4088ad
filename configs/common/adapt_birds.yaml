# `adapt` for fine classes, such as species: a larger backbone, on the middle of the image.
extends: adapt
backbone: facebook/dinov2-base
steps: 800
eval_every: 800
data: {image_size: 224}
adapt: {class_names: never}  # the text model knows too few species, and would take a while to show it
views:
  eval: {squash: false, crop_fraction: 0.875}
network: {inner_features: false}  # on photos they count for little, and take four times the room
