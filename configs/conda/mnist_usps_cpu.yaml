extends: common/comparison_frozen
method: conda
conda: {examples: 300, source_share: 0.9}
