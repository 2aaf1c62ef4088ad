"""Tells the domains apart."""

from torch import nn


def discriminator(inputs: int, width: int) -> nn.Module:
    """Two hidden layers with batch norm, and one logit for "target"."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, 1),
        nn.Flatten(0),
    )
