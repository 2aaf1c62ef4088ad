# Paper 2's photo tasks on two CPU cores: small images, and only the last stage of the original ImageNet ResNet-18 trains.
extends: common/paper2_photos
backbone: resnet18.tv_in1k
steps: 200
batch_size: 16
eval_every: 200
select: last
patience: 0
data: {image_size: 64, validation_shots: 0}
network: {frozen_layers: 7}
# Adam, as in pacs_cpu. The study resnet_weights has the paper's SGD.
optim: {name: adam, lr: 0.002, weight_decay: 0.00001, warmup_steps: 10}
rce: {separate_passes: true}
