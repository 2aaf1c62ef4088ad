# MNIST-M is still being learnt when the usual run ends. The views are those of every digit task.
extends: common/unified_digits
task: mnist_mnistm
steps: 14000
eval_every: 2000
log_every: 500
unified: {every_class: true}
