extends: common/paper1_digits
task: mnist_usps
concept_uda: {tau: 0.6}
