extends: common/comparison
method: utep
utep: {discriminator_width: 256, epochs: 2}
