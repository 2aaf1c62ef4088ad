extends: common/digits_cpu
method: concept_uda
task: svhn_mnist
# SVHN is far fainter than MNIST, and the two share batch norm's statistics.
network: {instance_norm: true}
concept_uda: {lambda_d: 0.1}
