extends: common/unified_digits
data: {source: "mnist:train", target: "mnistm:train", test: "mnistm:test"}
steps: 3000  # the one digit task that is still improving after 2,000
