# Paper 1's skin tasks.
extends: common/paper1
backbone: resnet18.tv_in1k
data: {image_size: 224}
views:
  # The authors take 0.8 to 1 of the area at 256 pixels, then the central 224.
  train: {scale: [0.61, 0.77], rotate: 15, flip: 0.5}
  target: {crop_fraction: 0.875}
  eval: {crop_fraction: 0.875}
concept_uda: {lambda_c: 10, lambda_d: 0.1}
