# As in the paper, the scored images are also the unlabelled training images.
extends: common/paper1_birds
data: {source: "waterbirds:source", target: "waterbirds:target", test: "waterbirds:target"}
concept_uda: {tau: 0.5}
