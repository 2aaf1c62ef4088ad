extends: common/pacs_cpu
data: {source: "pacs/photo", target: "pacs/cartoon", test: "pacs/cartoon"}
