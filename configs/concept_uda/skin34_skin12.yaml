extends: common/paper1_skin
task: skin34_skin12
concept_uda: {tau: 0.7}
