# The second stage after `adapt`: `unified` fine-tunes the backbone too. Give the first stage's run as --init.
# The backbone, the image size and the concepts are that run's. Its model has already adapted, so nothing waits.
method: unified
steps: 1000
batch_size: 16
eval_every: 250
optim: {name: adamw, lr: 0.0001, backbone_lr_scale: 0.05, layer_decay: 0.85, weight_decay: 0.01, warmup_steps: 20, clip: 1}
unified: {start: 0, wait: 0, ramp: 0, sureness: 0, balance: 1, lambda_d: 0}
views:
  train: {squash: true}
  strong: {scale: [0.5, 1.0], jitter: 0.5, brightness: 0.4, contrast: 0.4, saturation: 0.2, blur: 0.2, erase: 0.3}
  eval: {squash: true}
