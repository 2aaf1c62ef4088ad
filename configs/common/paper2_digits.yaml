# Paper 2's digit tasks.
extends: common/paper2
backbone: lenet
data: {image_size: 32}
views:
  strong: {scale: [0.6, 1.0], jitter: 0.8, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, greyscale: 0.2, blur: 0.5}
rce: {omega_1: 0.5, omega_2: 0.5, beta: 1}
