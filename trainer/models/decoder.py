"""Rebuilds an image in 0..1 from its concepts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Decoder(nn.Module):
    """Draws a small picture (32 pixels for digits, 39 for photos) and stretches it to the image's size."""

    def __init__(self, inputs: int, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.is_small = image_size <= 32
        if self.is_small:
            self.expand: nn.Module = nn.Linear(inputs, 1024)
            self.draw = nn.Sequential(
                *(nn.ReLU(), nn.ConvTranspose2d(64, 32, 4, 2, 1)),
                *(nn.ReLU(), nn.ConvTranspose2d(32, 16, 4, 2, 1)),
                *(nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 2, 1)),
            )
        else:
            self.expand = nn.Sequential(
                *(nn.Linear(inputs, 512), nn.BatchNorm1d(512), nn.ReLU()),
                *(nn.Linear(512, 1024), nn.BatchNorm1d(1024), nn.ReLU()),
            )
            self.draw = nn.Sequential(
                *(nn.ConvTranspose2d(64, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
                *(nn.ConvTranspose2d(32, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()),
                *(nn.ConvTranspose2d(8, 3, 3, 2), nn.BatchNorm2d(3)),
            )

    def forward(self, concepts: Tensor) -> Tensor:
        grid = self.expand(concepts).unflatten(1, (64, 4, 4)).contiguous(memory_format=torch.channels_last)
        picture = self.draw(grid).sigmoid()
        if picture.shape[-1] == self.image_size:
            return picture
        return F.interpolate(picture, self.image_size, mode="bilinear")
