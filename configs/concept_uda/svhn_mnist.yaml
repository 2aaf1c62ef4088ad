extends: common/paper1_digits
data: {source: "svhn:train", target: "mnist:train", test: "mnist:test"}
concept_uda: {tau: 0.7}
