# Paper 2's ablation on photos, with three shots. Each seed draws other shots.
recipe: common/paper2_photos_cpu
seeds: [0, 1, 2]
tasks: [amazon_webcam, photo_sketch]
columns:
  Accuracy %: target.accuracy
  Fidelity, same class: target.fidelity_same_class
  Fidelity, different class: target.fidelity_different_class
  Prototype distance: target.prototype_distance
methods:
  - {name: Linear probe, method: "benchmarks.linear_probe:LinearProbe"}
  - {name: S+T, method: source_target}
  - {name: RCE, method: rce, settings: {rce.pcg: false, rce.ccl: false}}
  - {name: RCE + PCG, method: rce, settings: {rce.ccl: false}}
  - {name: RCE + PCG + CCL, method: rce}
protocol: >
  Paper 2 fine-tunes a whole ResNet-34 at 224 px for up to 10,000 steps, on Office-Home and DomainNet, and chooses by
  validation. Here every row but the probe trains the last stage of a ResNet-18 at 64 px for 200 steps, and keeps the last.
