extends: common/comparison_frozen
method: conda
conda: {source_share: 0.9}
