extends: common/paper1_birds_cpu
task: cub_waterbirds
concept_uda: {tau: 0.7}
