# Relaxed against uniform alignment on Waterbirds-2, whose concept shares differ between the domains.
recipe: common/paper1_birds_cpu
seeds: [0, 1, 2]
settings: {task: waterbirds_2, method: concept_uda}
columns:
  Accuracy %: target.accuracy
  Mean class accuracy %: target.mean_class_accuracy
  Concept F1 %: target.concept_f1
  Error of concept shares, % points: target.concept_share_error
rows:
  - {name: No alignment, settings: {concept_uda: {lambda_d: 0}}}
  - {name: "lambda_d 0.3, tau 0.3", settings: {concept_uda: {lambda_d: 0.3, tau: 0.3}}}
  - {name: "lambda_d 0.3, tau 0.5", settings: {concept_uda: {lambda_d: 0.3, tau: 0.5}}}
  - {name: "lambda_d 0.3, tau 0.6", settings: {concept_uda: {lambda_d: 0.3, tau: 0.6}}}
  - {name: "lambda_d 0.3, uniform", settings: {concept_uda: {lambda_d: 0.3, alignment: uniform}}}
  - {name: "lambda_d 1, tau 0.3", settings: {concept_uda: {lambda_d: 1, tau: 0.3}}}
  - {name: "lambda_d 1, tau 0.5", settings: {concept_uda: {lambda_d: 1, tau: 0.5}}}
  - {name: "lambda_d 1, tau 0.6", settings: {concept_uda: {lambda_d: 1, tau: 0.6}}}
  - {name: "lambda_d 1, uniform", settings: {concept_uda: {lambda_d: 1, alignment: uniform}}}
  - {name: "lambda_d 3, tau 0.3", settings: {concept_uda: {lambda_d: 3, tau: 0.3}}}
  - {name: "lambda_d 3, tau 0.5", settings: {concept_uda: {lambda_d: 3, tau: 0.5}}}
  - {name: "lambda_d 3, tau 0.6", settings: {concept_uda: {lambda_d: 3, tau: 0.6}}}
  - {name: "lambda_d 3, uniform", settings: {concept_uda: {lambda_d: 3, alignment: uniform}}}
