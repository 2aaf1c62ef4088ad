extends: common/comparison
method: cem
