# Paper 2's protocol: three labelled and three validation images per target class. These recipes need a GPU.
method: rce
steps: 10000
batch_size: 24
select: validation
patience: 10
data: {shots: 3}
optim: {name: sgd, lr: 0.01, backbone_lr_scale: 0.1, schedule: cosine, weight_decay: 0.0005}
