# Full size, for eight GPUs under ZeRO 1 or 2. NOT YET RUN: the length and the rates are starting points.
extends: common/unified_resnet34
backbone: vit_large_patch16_224.augreg_in21k
steps: 10000
batch_size: 128
eval_every: 1000
checkpoint_every: 1000
optim: {name: adamw, lr: 0.001, backbone_lr_scale: 0.03, layer_decay: 0.85, weight_decay: 0.05, clip: 1}
