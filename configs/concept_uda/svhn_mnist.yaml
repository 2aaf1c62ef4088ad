extends: common/paper1_digits
task: svhn_mnist
concept_uda: {tau: 0.7}
