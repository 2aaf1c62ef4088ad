extends: common/paper1_birds_cpu
task: waterbirds_200
concept_uda: {tau: 0.7}
