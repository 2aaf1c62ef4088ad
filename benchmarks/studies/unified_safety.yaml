# Is adapting ever worse than not adapting? "Source only" is the same recipe without target images.
columns:
  Accuracy %: target.accuracy
rows:
  - {name: 'Demo, as it is: source only', recipe: demo, settings: {steps: 500, eval_every: 500, data.target: 'null'}}
  - {name: 'Demo, as it is: unified', recipe: demo, settings: {steps: 500, eval_every: 500}}
  - {name: 'Demo, skewed ten to one: source only', recipe: demo, settings: {steps: 500, eval_every: 500, data.skew: 10, data.target: 'null'}}
  - {name: 'Demo, skewed ten to one: unified', recipe: demo, settings: {steps: 500, eval_every: 500, data.skew: 10}}
  - {name: 'Demo, four classes absent: source only', recipe: demo, settings: {steps: 500, eval_every: 500, data.absent_classes: '[1, 4, 7, 8]', data.target: 'null'}}
  - {name: 'Demo, four classes absent: unified', recipe: demo, settings: {steps: 500, eval_every: 500, data.absent_classes: '[1, 4, 7, 8]'}}
  - {name: 'USPS, as it is: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 500, eval_every: 500, data.target: 'null'}}
  - {name: 'USPS, as it is: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 500, eval_every: 500}}
  - {name: 'USPS, skewed ten to one: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 500, eval_every: 500, data.skew: 10, data.target: 'null'}}
  - {name: 'USPS, skewed ten to one: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 500, eval_every: 500, data.skew: 10}}
  - {name: 'USPS, four classes absent: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 500, eval_every: 500, data.absent_classes: '[1, 4, 7, 8]', data.target: 'null'}}
  - {name: 'USPS, four classes absent: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 500, eval_every: 500, data.absent_classes: '[1, 4, 7, 8]'}}
  - {name: 'USPS, four classes absent, 1,500 steps: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 1500, eval_every: 500, data.absent_classes: '[1, 4, 7, 8]'}}
  - {name: 'USPS, four classes absent, 1,500 steps: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 1500, eval_every: 500, data.absent_classes: '[1, 4, 7, 8]', data.target: 'null'}}
