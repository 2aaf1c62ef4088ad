extends: common/paper1_skin
task: skin12_skin34
concept_uda: {tau: 0.3}
