# Which parts of unified help? Scored on development splits, since the answer chose the settings.
columns:
  Accuracy %: development.accuracy
  Concept F1 %: development.concept_f1
rows:
  - {name: 'MNIST-M: all parts', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000}}
  - {name: 'MNIST-M: no class consistency', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.lambda_class: 0}}
  - {name: 'MNIST-M: no concept consistency', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.lambda_concepts: 0}}
  - {name: 'MNIST-M: no grounding', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.lambda_grounding: 0}}
  - {name: 'MNIST-M: no alignment', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.lambda_d: 0}}
  - {name: 'MNIST-M: no contrast', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.lambda_contrast: 0}}
  - {name: 'MNIST-M: no averaging', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.teacher_decay: 0}}
  - {name: 'MNIST-M: with every_class', recipe: unified/mnist_mnistm_cpu, settings: {data.development: 1000, steps: 1000, eval_every: 1000, unified.every_class: true}}
  - {name: 'USPS: all parts', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600}}
  - {name: 'USPS: no class consistency', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600, unified.lambda_class: 0}}
  - {name: 'USPS: no concept consistency', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600, unified.lambda_concepts: 0}}
  - {name: 'USPS: no grounding', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600, unified.lambda_grounding: 0}}
  - {name: 'USPS: no alignment', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600, unified.lambda_d: 0}}
  - {name: 'USPS: no contrast', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600, unified.lambda_contrast: 0}}
  - {name: 'USPS: no averaging', recipe: unified/mnist_usps_cpu, settings: {data.development: 1500, steps: 600, eval_every: 600, unified.teacher_decay: 0}}
