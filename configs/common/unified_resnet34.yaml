# Full size, for a GPU. NOT YET RUN: the length and the rates are starting points.
extends: common/unified_photos
backbone: resnet34.tv_in1k
steps: 20000
batch_size: 32
eval_every: 2000
checkpoint_every: 2000
data: {image_size: 224}
optim: {backbone_lr_scale: 0.05, warmup_steps: 500}
unified: {teacher_decay: 0.999}
