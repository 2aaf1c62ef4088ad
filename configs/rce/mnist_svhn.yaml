extends: common/paper2_digits
data: {source: "mnist:train", target: "svhn:train", test: "svhn:test"}
