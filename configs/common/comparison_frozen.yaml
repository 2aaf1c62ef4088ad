# These methods train no backbone, so they need a pretrained one, and a higher rate for their few weights.
extends: common/comparison
backbone: resnet18.tv_in1k
network: {instance_norm: true}
optim: {lr: 0.02, schedule: constant}
