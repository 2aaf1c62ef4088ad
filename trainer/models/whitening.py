"""A fixed map that puts a frozen backbone's features on a common scale."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Whitening(nn.Module):
    """Scales each row to the length 1, then centres and turns it. A method fits the two buffers."""

    centre: Tensor
    matrix: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width) * width**0.5)

    def forward(self, features: Tensor) -> Tensor:
        return (F.normalize(features.to(self.centre.dtype), dim=1) - self.centre) @ self.matrix

    def after(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The weight [D, N] and bias that give from whitened rows what these give from rows of length 1."""
        centre, matrix = self.centre.cpu().double(), self.matrix.cpu().double()
        return torch.linalg.solve(matrix, weight.double()).float(), bias + (centre @ weight.double()).float()
