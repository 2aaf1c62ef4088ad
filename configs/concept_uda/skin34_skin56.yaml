# As in the paper, the scored images are also the unlabelled training images.
extends: common/paper1_skin
data: {source: "skincon:III-IV", target: "skincon:V-VI", test: "skincon:V-VI"}
concept_uda: {tau: 0.7}
