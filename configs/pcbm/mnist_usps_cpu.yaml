extends: common/comparison_frozen
method: pcbm
