extends: common/paper2_digits
data: {source: "usps:train", target: "mnist:train", test: "mnist:test"}
