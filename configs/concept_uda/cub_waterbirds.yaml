extends: common/paper1_birds
task: cub_waterbirds
concept_uda: {tau: 0.7}
