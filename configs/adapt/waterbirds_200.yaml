# Paper 1's task, with its 112 concepts. As in the paper, the scored images are also the unlabelled training images.
extends: adapt
backbone: facebook/dinov2-base
data: {source: "waterbirds:source200", target: "waterbirds:target200", test: "waterbirds:target200", image_size: 224}
views:
  eval: {squash: false, crop_fraction: 0.875}
