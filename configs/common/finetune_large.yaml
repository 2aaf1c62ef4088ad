# The second stage at full size, for eight GPUs under ZeRO 1 or 2. NOT YET RUN: the length and the rates are starting points.
extends: finetune
steps: 5000
batch_size: 128
eval_every: 1000
eval_batch_size: 128
checkpoint_every: 1000
optim: {warmup_steps: 250}
views:
  train: {flip: 0.5}
  strong: {flip: 0.5}
unified: {teacher_decay: 0.999}
