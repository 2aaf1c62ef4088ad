# Paper 2's photo tasks on two CPU cores: the original ImageNet ResNet-18 on small images, of which the last stage trains.
extends: common/paper2_photos
backbone: resnet18.tv_in1k
steps: 200
batch_size: 16
eval_every: 200
select: last
patience: 0
data: {image_size: 64, validation_shots: 0}
network: {frozen_layers: 7}
# In so few steps Adam gets further than the paper's SGD.
optim: {name: adam, lr: 0.002, weight_decay: 0.00001, warmup_steps: 10}
rce: {separate_passes: true}
