extends: common/paper1_digits
data: {source: "mnist:train", target: "mnistm:train", test: "mnistm:test"}
concept_uda: {tau: 0.6}
