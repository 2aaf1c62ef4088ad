extends: common/digits_cpu
method: concept_uda
data: {source: "svhn:train", target: "mnist:train", test: "mnist:test"}
