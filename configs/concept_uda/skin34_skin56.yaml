extends: common/paper1_skin
task: skin34_skin56
concept_uda: {tau: 0.7}
