"""Small networks on top of a feature vector."""

import itertools

import torch.nn.functional as F
from torch import Tensor, nn


class Sphere(nn.Module):
    """Scales each row to the length 1 / temperature, in float32."""

    def __init__(self, temperature: float = 0.05) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, values: Tensor) -> Tensor:
        exact = values if values.dtype.itemsize >= 4 else values.float()
        return F.normalize(exact, dim=1) / self.temperature


def cosine_neck(inputs: int, width: int) -> nn.Module:
    """With a bias-free linear layer after it, the classifier of the few-shot adaptation literature."""
    return nn.Sequential(nn.Linear(inputs, width), Sphere())


def normalised_layer(inputs: int, width: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), activation())


def perceptron(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers of these sizes, with the activation between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])
