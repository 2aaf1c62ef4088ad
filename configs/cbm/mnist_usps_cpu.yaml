extends: common/comparison
method: cbm
