"""Built-in networks for small images, trained from scratch."""

from collections.abc import Callable

from torch import nn


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def small() -> tuple[nn.Sequential, int]:
    """Five convolutions. Strides stand in for pooling, which halves the cost on a CPU."""
    layers = [
        _convolution(3, 32, kernel=5, stride=2),
        _convolution(32, 32),
        _convolution(32, 64, stride=2),
        _convolution(64, 64),
        _convolution(64, 128, stride=2),
    ]
    return nn.Sequential(*layers), 128


def lenet() -> tuple[nn.Sequential, int]:
    """Three convolutions with ReLU and dropout 0.1; a 32-pixel image ends as one position."""
    layers = [
        nn.Sequential(nn.Conv2d(3, 32, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(64, 128, 5), nn.ReLU(), nn.Dropout(0.1)),
    ]
    return nn.Sequential(*layers), 128


BUILT_IN: dict[str, Callable[[], tuple[nn.Sequential, int]]] = {"small": small, "lenet": lenet}
