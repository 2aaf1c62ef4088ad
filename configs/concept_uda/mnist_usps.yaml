extends: common/paper1_digits
data: {source: "mnist:train", target: "usps:train", test: "usps:test"}
concept_uda: {tau: 0.6}
