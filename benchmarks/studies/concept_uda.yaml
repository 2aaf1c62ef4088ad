columns:
  Accuracy %: target.accuracy
  Concept F1 %: target.concept_f1
  F1 of "absent" %: target.concept_f1_always_absent
rows:
  - {name: MNIST to USPS, recipe: concept_uda/mnist_usps_cpu, seeds: [0, 1, 2], paper: "96.0"}
  - name: MNIST to USPS, no alignment
    recipe: concept_uda/mnist_usps_cpu
    settings: {concept_uda.lambda_d: 0}
    seeds: [0, 1, 2]
    paper: 73.7 (CEM)
  - {name: MNIST to MNIST-M (subset), recipe: concept_uda/mnist_mnistm_cpu, paper: "95.2"}
  - {name: SVHN (subset) to MNIST, recipe: concept_uda/svhn_mnist_cpu, paper: "82.5"}
