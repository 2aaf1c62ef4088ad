extends: common/comparison_3_shot
method: disenn
disenn: {robustness_every: 10}  # as paper 2 does on photos
