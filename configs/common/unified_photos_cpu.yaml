# PACS on two CPU cores, with three labelled target images per class.
extends: common/unified_photos
backbone: resnet18.tv_in1k
steps: 500
eval_every: 250
batch_size: 16
network: {frozen_layers: 3}
data: {image_size: 64, shots: 3, validation_shots: 0}
