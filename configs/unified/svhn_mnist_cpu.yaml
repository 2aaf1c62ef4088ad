extends: common/unified_digits
data: {source: "svhn:train", target: "mnist:train", test: "mnist:test"}
