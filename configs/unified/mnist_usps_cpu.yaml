extends: common/unified_digits
data: {source: "mnist:train", target: "usps:train", test: "usps:test"}
