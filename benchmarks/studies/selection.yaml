# The test accuracy that each way of choosing a checkpoint would have had. The runs are concept_uda.yaml's.
columns:
  Last %: accuracy_if_selected_by.last
  Source validation %: accuracy_if_selected_by.source_validation
  Information %: accuracy_if_selected_by.information
  Oracle %: oracle.accuracy
rows:
  - {name: MNIST to USPS, recipe: concept_uda/mnist_usps_cpu, seeds: [0, 1, 2]}
  - {name: MNIST to MNIST-M (subset), recipe: concept_uda/mnist_mnistm_cpu}
  - {name: SVHN (subset) to MNIST, recipe: concept_uda/svhn_mnist_cpu}
