extends: common/paper2_digits
data: {source: "svhn:train", target: "mnist:train", test: "mnist:test"}
