# timm's A1 weights, which a bare `resnet18` means, against the original ImageNet weights: S+T with three shots.
recipe: common/paper2_photos_cpu
seeds: [0, 1, 2]
settings: {task: amazon_webcam, method: source_target}
rows:
  - {name: "Original, probe", method: &probe "benchmarks.linear_probe:LinearProbe"}
  - {name: "A1, probe", method: *probe, settings: {backbone: resnet18}}
  - {name: "Original, Adam"}
  - {name: "A1, Adam", settings: {backbone: resnet18}}
  - {name: "Original, paper 2's SGD", settings: &sgd {optim.name: sgd, optim.lr: 0.01, optim.weight_decay: 0.0005}}
  - {name: "A1, paper 2's SGD", settings: {<<: *sgd, backbone: resnet18}}
