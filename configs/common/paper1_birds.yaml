# Paper 1's bird tasks.
# The authors crop 299 pixels from the centre without resizing; here the shorter side is resized first.
extends: common/paper1
backbone: resnet50.tv_in1k
data: {image_size: 299}
network: {mean: 0.5, std: 2}
views:
  train: {scale: [0.08, 1.0], flip: 0.5, jitter: 1, brightness: 0.1255, saturation: 0.5}
  eval: {crop_fraction: 0.875}
concept_uda: {lambda_c: 5, lambda_d: 0.3}
