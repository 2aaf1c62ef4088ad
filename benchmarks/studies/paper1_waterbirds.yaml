# Paper 1's Tables 1 and 2, and our swap loss. `python -m benchmarks.explanations.paper1_curves` then draws these runs' interventions.
recipe: common/paper1_birds_cpu
seeds: [0, 1, 2]
tasks:
  - waterbirds_2
  - {task: waterbirds_200, settings: {concept_uda.tau: 0.7}}
columns:
  Accuracy %: target.accuracy
  Mean class accuracy %: target.mean_class_accuracy
  Concept accuracy %: target.concept_accuracy
  Concept F1 %: target.concept_f1
methods:
  - {name: Linear probe, method: "benchmarks.linear_probe:LinearProbe", seeds: [0]}
  - {name: CBM, method: cbm, paper: 74.8 / 63.9}
  - {name: CEM, method: cem, paper: 70.3 / 62.3}
  - {name: DANN, method: dann, paper: 48.1 / 67.2}
  - {name: GH++, method: gradient_harmonization, settings: {gradient_harmonization.variant: gh++}, paper: 45.7 / 79.9}
  - {method: concept_uda, paper: 92.9 / 75.9}
  - {name: concept_uda + swap loss, method: concept_uda, settings: {concept_uda.lambda_swap: 1}}
  - method: adapt
    recipe: common/adapt_birds
    settings: {backbone: facebook/dinov2-small, steps: 1000, batch_size: 32, eval_every: 1000}
protocol: >
  Paper 1 fine-tunes a ResNet-50 at 299 px for 50,000 steps and picks its epoch on the test set. Here every row but the
  probe trains its heads for 1,000 steps of 32 on a frozen DINOv2-small, without augmentation, and keeps the last. The rate,
  and GH++ over SRDC and UTEP, were chosen on Waterbirds' validation images. adapt keeps its own optimiser, and has an
  advantage: its labelling was tuned on a third of the scored images. The probe draws no random numbers.
