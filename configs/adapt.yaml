# A concept model on a frozen foundation backbone. `conceptshift adapt SOURCE TARGET` is this recipe; it names no data.
method: adapt
steps: 400
batch_size: 128
eval_every: 200
checkpoint_every: 2000
log_every: 100
eval_batch_size: 1024
optim: {name: adamw, lr: 0.003, weight_decay: 0.3, warmup_steps: 20}
views:
  eval: {squash: true}
