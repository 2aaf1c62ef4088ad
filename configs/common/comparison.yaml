# The one protocol under which all methods are compared: MNIST to USPS on two CPU cores, with the last checkpoint.
backbone: small
batch_size: 32
steps: 500
eval_every: 500
data: {source: "mnist:train", target: "usps:train", test: "usps:test", image_size: 32}
optim: {lr: 0.002, warmup_steps: 50}
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.2, shear: 10}
  strong: {rotate: 12, translate: 0.1, zoom: 0.25, shear: 12, blur: 0.2, blur_sigma: [0.3, 1.2], convolve: 0.5, noise: 0.5, erase: 0.3}
concept_uda: {lambda_d: 0.3}
rce: {omega_1: 0.5, omega_2: 0.5, beta: 1}
