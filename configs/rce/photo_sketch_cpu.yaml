extends: common/pacs_cpu
data: {source: "pacs/photo", target: "pacs/sketch", test: "pacs/sketch"}
