# The same protocol with three labelled target images per class. Each seed draws other shots.
columns:
  Accuracy %: target.accuracy
  Fidelity, same class: target.fidelity_same_class
  Fidelity, different class: target.fidelity_different_class
  Step, ms: seconds_per_step
rows:
  - {name: S+T, recipe: common/comparison_3_shot, seeds: &seeds [0, 1, 2], settings: {method: source_target}, paper: '54'}
  - {name: senn, recipe: senn/mnist_usps_cpu, seeds: *seeds, paper: '43'}
  - {name: disenn, recipe: disenn/mnist_usps_cpu, seeds: *seeds, paper: '43'}
  - {name: botcl, recipe: botcl/mnist_usps_cpu, seeds: *seeds, paper: '58'}
  - {name: unsupervised_cbm, recipe: unsupervised_cbm/mnist_usps_cpu, seeds: *seeds, paper: '54'}
  - {name: rce, recipe: common/comparison_3_shot, seeds: *seeds, settings: {method: rce}, paper: '60'}
protocol: >
  Paper 2 trains a LeNet for up to 10,000 steps and chooses by validation. It does not say which shots it uses.
