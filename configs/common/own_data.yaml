# What holds when data.source is given without a recipe. No view flips, since that can change a class.
method: concept_uda
views:
  train: {rotate: 10, translate: 0.08, zoom: 0.15}
  strong: {scale: [0.5, 1.0], jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, greyscale: 0.2}
concept_uda: {lambda_d: 0.3, randint: 0.25, lambda_swap: 1}
