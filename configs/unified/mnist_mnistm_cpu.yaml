extends: common/unified_digits
data: {source: "mnist:train", target: "mnistm:train", test: "mnistm:test"}
