# What holds when data.source and --method unified are given without a recipe. No view flips, and most strong views
# keep their colours, since either can decide a class.
method: unified
optim: {lr: 0.002, backbone_lr_scale: 0.25, warmup_steps: 50}
views:
  train: {rotate: 5, translate: 0.04, zoom: 0.1}
  strong: {rotate: 12, translate: 0.1, zoom: 0.35, shear: 12, blur: 0.2, blur_sigma: [0.3, 1.2], convolve: 0.4, noise: 0.4, erase: 0.3}
