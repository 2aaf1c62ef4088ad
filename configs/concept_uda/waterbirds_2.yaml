extends: common/paper1_birds
task: waterbirds_2
concept_uda: {tau: 0.5}
