# Is adapting ever worse than not adapting? "Source only" is the same recipe without target images.
columns:
  Accuracy %: target.accuracy
rows:
  - {name: 'Demo, as it is: source only', recipe: demo, settings: {steps: 600, eval_every: 600, data.target: 'null'}}
  - {name: 'Demo, as it is: unified', recipe: demo, settings: {steps: 600, eval_every: 600}}
  - {name: 'Demo, skewed ten to one: source only', recipe: demo, settings: {steps: 600, eval_every: 600, data.skew: 10, data.target: 'null'}}
  - {name: 'Demo, skewed ten to one: unified', recipe: demo, settings: {steps: 600, eval_every: 600, data.skew: 10}}
  - {name: 'Demo, four classes absent: source only', recipe: demo, settings: {steps: 600, eval_every: 600, data.absent_classes: '[1, 4, 7, 8]', data.target: 'null'}}
  - {name: 'Demo, four classes absent: unified', recipe: demo, settings: {steps: 600, eval_every: 600, data.absent_classes: '[1, 4, 7, 8]'}}
  - {name: 'USPS, as it is: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.target: 'null'}}
  - {name: 'USPS, as it is: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600}}
  - {name: 'USPS, skewed ten to one: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.skew: 10, data.target: 'null'}}
  - {name: 'USPS, skewed ten to one: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.skew: 10}}
  - {name: 'USPS, four classes absent: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.absent_classes: '[1, 4, 7, 8]', data.target: 'null'}}
  - {name: 'USPS, four classes absent: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.absent_classes: '[1, 4, 7, 8]'}}
  - {name: 'USPS, four classes absent, 2,000 steps: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 2000, data.absent_classes: '[1, 4, 7, 8]', data.target: 'null'}}
  - {name: 'USPS, four classes absent, 2,000 steps: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 2000, data.absent_classes: '[1, 4, 7, 8]'}}
  - {name: 'USPS, seven classes absent: source only', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.absent_classes: '[0, 1, 2, 4, 6, 7, 8]', data.target: 'null'}}
  - {name: 'USPS, seven classes absent: unified', recipe: unified/mnist_usps_cpu, settings: {steps: 600, eval_every: 600, data.absent_classes: '[0, 1, 2, 4, 6, 7, 8]'}}
