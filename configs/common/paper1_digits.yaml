# Paper 1's digit tasks.
extends: common/paper1
backbone: resnet18.tv_in1k
data: {image_size: 32}
network: {mean: 0.5, std: 0.5}
optim: {weight_decay: 0.00001}
concept_uda: {lambda_c: 5, lambda_d: 0.1}
