extends: common/digits_cpu
method: concept_uda
data: {source: "svhn:train", target: "mnist:train", test: "mnist:test"}
# SVHN is far fainter than MNIST, and the two share batch norm's statistics.
network: {instance_norm: true}
concept_uda: {lambda_d: 0.1}
