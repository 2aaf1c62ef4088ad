extends: common/unified_photos_cpu
data: {source: "pacs/photo", target: "pacs/cartoon", test: "pacs/cartoon"}
