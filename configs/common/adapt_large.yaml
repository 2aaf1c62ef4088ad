# The first stage at full size, for GPUs. NOT YET RUN: the length is a starting point.
extends: adapt
backbone: facebook/dinov2-large
steps: 4000
batch_size: 512
eval_every: 2000
network: {inner_features: false}  # on photos they count for little, and take four times the room
