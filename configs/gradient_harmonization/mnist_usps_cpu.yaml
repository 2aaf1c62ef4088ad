extends: common/comparison
method: gradient_harmonization
gradient_harmonization: {discriminator_width: 256}
