extends: common/comparison_3_shot
method: unsupervised_cbm
unsupervised_cbm: {width: 128}
