columns:
  Accuracy %: target.accuracy
  Fidelity, same class: target.fidelity_same_class
  Fidelity, different class: target.fidelity_different_class
rows:
  - {name: S+T, recipe: source_target/photo_sketch_cpu}
  - {name: RCE, recipe: rce/photo_sketch_cpu, settings: {rce.pcg: false, rce.ccl: false}}
  - {name: RCE + PCG, recipe: rce/photo_sketch_cpu, settings: {rce.ccl: false}}
  - {name: RCE + PCG + CCL, recipe: rce/photo_sketch_cpu}
