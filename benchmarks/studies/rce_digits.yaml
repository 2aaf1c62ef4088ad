columns:
  Accuracy %: target.accuracy
  Fidelity, same class: target.fidelity_same_class
  Fidelity, different class: target.fidelity_different_class
rows:
  - {name: S+T, recipe: source_target/mnist_usps_cpu, seeds: [0, 1, 2], paper: "54"}
  - {name: RCE, recipe: rce/mnist_usps_cpu, settings: {rce.pcg: false, rce.ccl: false}, seeds: [0, 1, 2], paper: "43"}
  - {name: RCE + PCG, recipe: rce/mnist_usps_cpu, settings: {rce.ccl: false}, seeds: [0, 1, 2], paper: "58"}
  - {name: RCE + PCG + CCL, recipe: rce/mnist_usps_cpu, seeds: [0, 1, 2], paper: "60"}
  - {name: "RCE + PCG + CCL, rolling bank", recipe: rce/mnist_usps_cpu, settings: {rce.bank: rolling}}
