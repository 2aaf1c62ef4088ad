extends: common/comparison
method: dann_concepts
dann_concepts: {discriminator_width: 256}
