extends: common/paper2_digits
data: {source: "svhn:train", target: "usps:train", test: "usps:test"}
