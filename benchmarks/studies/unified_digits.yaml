columns:
  Accuracy %: target.accuracy
  Concept F1 %: target.concept_f1
  Fidelity, same class: target.fidelity_same_class
  Fidelity, different class: target.fidelity_different_class
rows:
  - {name: Demo, recipe: demo, seeds: &seeds [0, 1, 2]}
  - {name: MNIST to USPS, recipe: unified/mnist_usps_cpu, seeds: *seeds, paper: '96.0'}
  - {name: MNIST to MNIST-M (subset), recipe: unified/mnist_mnistm_cpu, seeds: *seeds, paper: '95.2'}
  - {name: "MNIST to MNIST-M (subset), long", recipe: unified/mnist_mnistm_long_cpu, seeds: *seeds, paper: '95.2'}
  - {name: SVHN (subset) to MNIST, recipe: unified/svhn_mnist_cpu, seeds: *seeds, paper: '82.5'}
protocol: >
  Paper 1 trains a pretrained ResNet-18 for 50,000 steps on the whole sets without augmentation, its code picks the epoch
  on the test set, and its MNIST-M code trains on the target's labels. Ours train a small network from scratch and keep
  the last step.
