extends: common/comparison
method: dann
dann: {discriminator_width: 256}
