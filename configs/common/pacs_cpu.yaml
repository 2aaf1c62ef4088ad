# PACS on two CPU cores: paper 2's protocol with a pretrained ResNet-18 and small images.
extends: common/paper2_photos
backbone: resnet18
steps: 200
eval_every: 100
patience: 0
data: {image_size: 64}
