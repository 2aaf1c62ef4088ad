# Paper 1's optimisation, as its released code sets it. These recipes need a GPU.
method: concept_uda
steps: 50000
batch_size: 32
checkpoint_every: 1000
eval_every: 1000
optim: {name: adam, lr: 0.001, backbone_lr_scale: 0.1, schedule: inverse, decay_rate: 0.001, weight_decay: 0.00004}
