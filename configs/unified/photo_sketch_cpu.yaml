extends: common/unified_photos_cpu
data: {source: "pacs/photo", target: "pacs/sketch", test: "pacs/sketch"}
