extends: common/comparison_frozen
method: conda
conda: {examples: 300, source_share: 0.9}
# At the constant rate, adapting made it worse; the cosine leaves its last steps a gentle one.
optim: {schedule: cosine}
