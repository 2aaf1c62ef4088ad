extends: common/comparison
data: {shots: 3, validation_shots: 0}
