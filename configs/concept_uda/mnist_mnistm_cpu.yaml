extends: common/digits_cpu
method: concept_uda
data: {source: "mnist:train", target: "mnistm:train", test: "mnistm:test"}
