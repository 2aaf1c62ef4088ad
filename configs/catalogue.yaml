# The tasks, and the preset in common/ that each method takes on them. A recipe's name is METHOD/TASK and a form's ending.
# `others` serves every method that is not named, and `conceptshift recipes` does not list those in brackets.
# Settings beside `extends` come after the task's.
# A file of the same name, such as concept_uda/svhn_mnist.yaml, wins.

digits:
  name: "{source}_{target}"
  domains: {mnist: mnist, usps: usps, svhn: svhn, mnistm: mnistm}
  data: {source: "{source}:train", target: "{target}:train", test: "{target}:test"}
  forms:
    "":
      concept_uda (others): paper1_digits
      rce (source_target) (senn) (disenn) (botcl) (unsupervised_cbm): paper2_digits
      unified: unified_digits
      adapt: adapt
      (zero_shot): &zero_shot_digits {extends: zero_shot, data: {target: null}, zero_shot: {prompt: 'a photo of the number: "{}".'}}
    _cpu:
      concept_uda: digits_cpu
      (adapt): adapt
      rce source_target: paper2_digits_cpu
      unified: unified_digits
      cbm cem (others): comparison
      botcl: comparison_3_shot
      senn: {extends: comparison_3_shot, senn: {robustness_every: 10}}  # as paper 2 does on photos
      disenn: {extends: comparison_3_shot, disenn: {robustness_every: 10}}
      unsupervised_cbm: {extends: comparison_3_shot, unsupervised_cbm: {width: 128}}
      dann: {extends: comparison, dann: {discriminator_width: 256}}
      dann_concepts: {extends: comparison, dann_concepts: {discriminator_width: 256}}
      gradient_harmonization: {extends: comparison, gradient_harmonization: {discriminator_width: 256}}
      utep: {extends: comparison, utep: {discriminator_width: 256, epochs: 2}}
      mcd: {extends: comparison, mcd: {width: 128}}
      srdc: {extends: comparison, srdc: {width: 128, epochs: 10, source_sample: 2000}}
      pcbm: {extends: comparison_frozen, pcbm: {examples: 300}}
      # At the constant rate, adapting made it worse; the cosine leaves its last steps a gentle one.
      conda: {extends: comparison_frozen, conda: {examples: 300, source_share: 0.9}, optim: {schedule: cosine}}
      zero_shot: *zero_shot_digits

# Here and in the next three, as in the papers, the scored images are also the unlabelled training images.
pacs:
  name: "{source}_{target}"
  domains: {photo: photo, art: art_painting, cartoon: cartoon, sketch: sketch}
  data: {source: "pacs/{source}", target: "pacs/{target}", test: "pacs/{target}"}
  forms:
    "": &photos
      adapt: adapt
      unified: unified_resnet34
      rce (source_target) (senn) (disenn) (botcl) (unsupervised_cbm): paper2_photos
      (zero_shot): &zero_shot {extends: zero_shot, data: {target: null, labelled: null, validation: null}}
      (others): &without_shots {extends: paper2_photos, data: {shots: 0, labelled: null, validation: null}, select: last, patience: 0}
    _cpu: &photos_cpu
      (adapt): adapt
      unified: unified_photos_cpu
      rce source_target (senn) (disenn) (botcl) (unsupervised_cbm): pacs_cpu
      (zero_shot): *zero_shot
      (others): {<<: *without_shots, extends: pacs_cpu}

office31:
  name: "{source}_{target}"
  domains: {amazon: amazon, webcam: webcam, dslr: dslr}
  data: {source: "office31/{source}", target: "office31/{target}", test: "office31/{target}"}
  forms: {"": *photos, _cpu: *photos_cpu}

birds:
  tasks:
    waterbirds_2: {source: "waterbirds:source", target: "waterbirds:target", test: "waterbirds:target"}
    waterbirds_200: {source: "waterbirds:source200", target: "waterbirds:target200", test: "waterbirds:target200"}
    cub_waterbirds: {source: "cub:train", target: "waterbirds:target200", test: "waterbirds:target200"}
  forms:
    "": {adapt: adapt_birds, unified: unified_resnet34, concept_uda (others): paper1_birds, (zero_shot): *zero_shot}
    _cpu:
      adapt: {extends: adapt_birds, backbone: facebook/dinov2-small}
      concept_uda (others): paper1_birds_cpu
      (zero_shot): *zero_shot

skincon:
  name: "skin{source}_skin{target}"
  domains: {"12": I-II, "34": III-IV, "56": V-VI}
  data: {source: "skincon:{source}", target: "skincon:{target}", test: "skincon:{target}"}
  forms:
    "": {adapt: adapt, unified: unified_resnet34, concept_uda (others): paper1_skin, (zero_shot): *zero_shot}

# None of the recipes from here on has been run.
officehome:
  name: "officehome_{source}_{target}"
  domains: {art: Art, clipart: Clipart, product: Product, real: Real}
  data:
    source: "lists/office_home/labeled_source_images_{source}.txt"
    labelled: "lists/office_home/labeled_target_images_{target}_3.txt"
    drop_overlap: "false"  # as the published results do
    validation: "lists/office_home/validation_target_images_{target}_3.txt"
    target: "lists/office_home/unlabeled_target_images_{target}_3.txt"
    test: "lists/office_home/unlabeled_target_images_{target}_3.txt"
  forms: &large
    "": {<<: *photos, adapt: adapt_large}
    _vit: {unified: unified_vit}
    _after_adapt: &after_adapt
      unified: {extends: [adapt_large, finetune_large], init: "runs/adapt/{task}"}

domainnet126:
  name: "domainnet126_{source}_{target}"
  domains: {real: real, clipart: clipart, painting: painting, sketch: sketch}
  data:
    source: "lists/domainnet126/labeled_source_images_{source}.txt"
    labelled: "lists/domainnet126/labeled_target_images_{target}_3.txt"
    drop_overlap: "false"  # as the published results do
    validation: "lists/domainnet126/validation_target_images_{target}_3.txt"
    target: "lists/domainnet126/unlabeled_target_images_{target}_3.txt"
    test: "lists/domainnet126/unlabeled_target_images_{target}_3.txt"
  forms: *large

domainnet345:
  name: "domainnet345_{source}_{target}"
  domains: {real: real, clipart: clipart, painting: painting, sketch: sketch, infograph: infograph, quickdraw: quickdraw}
  data: {source: "domainnet/{source}_train.txt", target: "domainnet/{target}_train.txt", test: "domainnet/{target}_test.txt"}
  as_source: {painting: {extra_classes: [t-shirt]}}
  forms:
    # Painting lacks one class of the 345, which `every_class` tolerates.
    "": {<<: *photos, adapt: adapt_large, unified: {extends: unified_resnet34, unified: {every_class: true}}}
    _vit: {unified: {extends: unified_vit, unified: {every_class: true}}}
    _after_adapt: *after_adapt

visda:
  name: "visda_{source}_{target}"
  domains: {synthetic: train, real: validation}
  data: {source: "visda2017/{source}/image_list.txt", target: "visda2017/{target}/image_list.txt", test: "visda2017/{target}/image_list.txt"}
  forms: *large
