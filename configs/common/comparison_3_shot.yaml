# The same protocol with three labelled target images a class.
extends: common/comparison
data: {shots: 3, validation_shots: 0}
