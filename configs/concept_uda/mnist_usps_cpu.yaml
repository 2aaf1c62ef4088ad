extends: common/digits_cpu
method: concept_uda
data: {source: "mnist:train", target: "usps:train", test: "usps:test"}
