# As in the paper, the scored images are also the unlabelled training images.
extends: common/paper1_birds
data: {source: "cub:train", target: "waterbirds:target200", test: "waterbirds:target200"}
concept_uda: {tau: 0.7}
