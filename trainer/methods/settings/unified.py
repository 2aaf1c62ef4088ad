"""A concept embedding model that teaches itself the target, with or without concept labels and target labels."""

from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share


class Settings(Section):
    discovered: NonNegativeInt | None = None
    """Concepts to discover beside the labelled ones; by default as many as it takes to tell the classes apart."""
    embedding_size: PositiveInt = 16
    """Size of each concept's positive and negative embedding."""
    lambda_c: NonNegativeFloat = 2.0
    """Weight of the concept loss."""
    lambda_swap: NonNegativeFloat = 0.5
    """Weight of the swap loss, which makes the class follow from the concepts."""
    lambda_d: NonNegativeFloat = 0.1
    """Weight of relaxed alignment."""
    tau: PositiveFloat = 0.6
    """The student works against the discriminator while the discriminator's loss is under this."""
    discriminator_width: PositiveInt = 128
    """Width of the discriminator's two hidden layers."""
    lambda_contrast: NonNegativeFloat = 0.1
    """Weight of NT-Xent between the student's and the teacher's concept embeddings."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    contrast_width: PositiveInt = 256
    """Wider concept embeddings are projected to this many numbers for NT-Xent, which all ranks exchange."""
    lambda_class: NonNegativeFloat = 1.0
    """Weight of the teacher's confident classes on the target."""
    lambda_concepts: NonNegativeFloat = 1.0
    """Weight of the teacher's concepts for those images."""
    lambda_grounding: NonNegativeFloat = 1.0
    """Weight of their classes' mean concepts."""
    ramp: Share = 0.2
    """Share of the steps over which alignment and the losses on the teacher's answers rise to their weights."""
    threshold: Share = 0.7
    """The probability from which the teacher counts as confident. It falls to this from 1 during the ramp."""
    every_class: bool = False
    """The target is known to hold every class. That is taken as known when each class has a target label."""
    balance: PositiveFloat = 10.0
    """With every_class: the largest factor on the odds of a class that is named too often or too seldom; 1: none."""
    start: Share = 0.2
    """Without every_class: share of the steps before the ramp begins."""
    wait: NonNegativeInt = 400
    """Without every_class: the fewest steps before the ramp begins, though never more than half the run."""
    sureness: Share = 0.8
    """Without every_class: adapting fades under this mean confidence on the target, and stops 0.15 under it."""
    teacher_decay: Share = 0.99
    """Share of the teacher that a step keeps; 0 makes it a copy of the student."""
