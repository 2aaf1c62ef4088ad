extends: common/comparison_3_shot
method: disenn
