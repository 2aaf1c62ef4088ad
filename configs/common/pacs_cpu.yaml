# PACS on two CPU cores: paper 2's protocol with a pretrained ResNet-18 and small images.
extends: common/paper2_photos
backbone: resnet18.tv_in1k
steps: 120
eval_every: 60
patience: 0
data: {image_size: 64}
# In so few steps Adam gets further than the paper's SGD.
optim: {name: adam, lr: 0.002, backbone_lr_scale: 0.25, weight_decay: 0.00001, warmup_steps: 10}
