columns:
  Accuracy %: target.accuracy
  Fidelity, same class: target.fidelity_same_class
  Fidelity, different class: target.fidelity_different_class
settings: {backbone: resnet18.a1_in1k}  # as measured; the recipe has the original weights
rows:
  - {name: "Photo to sketch: S+T", recipe: unified/photo_sketch_cpu, seeds: &seeds [0, 1, 2], settings: {method: source_target}}
  - {name: "Photo to sketch: unified", recipe: unified/photo_sketch_cpu, seeds: *seeds}
  - {name: "Photo to cartoon: S+T", recipe: unified/photo_cartoon_cpu, seeds: *seeds, settings: {method: source_target}}
  - {name: "Photo to cartoon: unified", recipe: unified/photo_cartoon_cpu, seeds: *seeds}
protocol: >
  As in paper 2, the unlabelled target images are the ones that are scored, less the three shots a class, which each seed
  draws anew. Neither paper has results on PACS.
