extends: common/comparison_3_shot
method: senn
senn: {robustness_every: 10}  # as paper 2 does on photos
