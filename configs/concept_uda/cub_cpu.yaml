# CUB's 112 concepts on two CPU cores, with whichever of its images are present. There is no domain shift.
method: concept_uda
backbone: resnet18.tv_in1k
steps: 120
batch_size: 16
data: {source: "cub:train", target: "cub:test", test: "cub:test", image_size: 96, skip_broken: true}
optim: {lr: 0.002, backbone_lr_scale: 0.25, warmup_steps: 10}
views:
  train: {scale: [0.4, 1.0], flip: 0.5}
  eval: {crop_fraction: 0.875}
concept_uda: {embedding_size: 16, discriminator_width: 128, lambda_d: 0, randint: 0.25, lambda_swap: 1}
