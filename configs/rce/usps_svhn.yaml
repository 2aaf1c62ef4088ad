extends: common/paper2_digits
data: {source: "usps:train", target: "svhn:train", test: "svhn:test"}
