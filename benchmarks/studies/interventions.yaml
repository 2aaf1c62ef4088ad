# The runs whose curves `python -m benchmarks.explanations.interventions` draws.
columns:
  Accuracy %: target.accuracy
  Concept F1 %: target.concept_f1
rows:
  - {name: MNIST to USPS, recipe: concept_uda/mnist_usps_cpu}
  - {name: MNIST to MNIST-M (subset), recipe: concept_uda/mnist_mnistm_cpu}
  - {name: SVHN (subset) to MNIST, recipe: concept_uda/svhn_mnist_cpu}
  - {name: CUB (ten classes), recipe: concept_uda/cub_cpu, settings: {backbone: resnet18.a1_in1k}}
