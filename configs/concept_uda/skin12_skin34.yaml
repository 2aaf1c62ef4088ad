# As in the paper, the scored images are also the unlabelled training images.
extends: common/paper1_skin
data: {source: "skincon:I-II", target: "skincon:III-IV", test: "skincon:III-IV"}
concept_uda: {tau: 0.3}
