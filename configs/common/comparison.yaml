# The one protocol under which all methods are compared: MNIST to USPS on two CPU cores, with the last checkpoint.
backbone: small
batch_size: 32
steps: 500
eval_every: 500
data: {source: "mnist:train", target: "usps:train", test: "usps:test", image_size: 32}
optim: {lr: 0.002, warmup_steps: 50}
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.2, shear: 10}
