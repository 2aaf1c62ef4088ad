# Every method under the protocol of configs/common/comparison.yaml, with no target labels.
columns:
  Accuracy %: target.accuracy
  Concept F1 %: target.concept_f1
  Step, ms: seconds_per_step
rows:
  - {name: Source only, recipe: common/comparison, seeds: &seeds [0, 1, 2], settings: {method: source_target}}
  - {name: cbm, recipe: cbm/mnist_usps_cpu, seeds: *seeds, paper: '61.8'}
  - {name: cem, recipe: cem/mnist_usps_cpu, seeds: *seeds, paper: '73.7'}
  - {name: cem without RandInt, recipe: cem/mnist_usps_cpu, seeds: *seeds, settings: {cem.randint: 0}, paper: '72.9'}
  - {name: dann, recipe: dann/mnist_usps_cpu, seeds: *seeds, paper: '74.0'}
  - {name: dann_concepts, recipe: dann_concepts/mnist_usps_cpu, seeds: *seeds}
  - {name: mcd, recipe: mcd/mnist_usps_cpu, seeds: *seeds, paper: '93.9'}
  - {name: srdc, recipe: srdc/mnist_usps_cpu, seeds: *seeds, paper: '93.7'}
  - {name: utep, recipe: utep/mnist_usps_cpu, seeds: *seeds, paper: '95.0'}
  - {name: GH, recipe: gradient_harmonization/mnist_usps_cpu, seeds: *seeds}
  - {name: GH++, recipe: gradient_harmonization/mnist_usps_cpu, seeds: *seeds, settings: {gradient_harmonization.variant: gh++}, paper: '93.4'}
  - {name: concept_uda, recipe: common/comparison, seeds: *seeds, settings: {method: concept_uda}, paper: '96.0'}
  - {name: concept_uda with GH++, recipe: common/comparison, seeds: *seeds, settings: {method: concept_uda, concept_uda.harmonise: gh++}}
  - {name: unified, recipe: common/comparison, seeds: *seeds, settings: {method: unified}}
  - {name: pcbm (frozen ResNet-18), recipe: pcbm/mnist_usps_cpu, seeds: *seeds, settings: {backbone: resnet18.a1_in1k}, paper: '15.6'}
  - {name: conda (frozen ResNet-18), recipe: conda/mnist_usps_cpu, seeds: *seeds, settings: {backbone: resnet18.a1_in1k}, paper: '17.9'}
protocol: >
  Paper 1 trains a pretrained ResNet-18 for 50,000 steps without augmentation, its code picks the epoch on the test set,
  and its PCBM and CONDA stand on CLIP. Ours train a small network from scratch for 500 steps and keep the last.
