extends: common/comparison_frozen
method: pcbm
pcbm: {examples: 300}
