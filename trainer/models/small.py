"""Built-in networks for small images, trained from scratch."""

from collections.abc import Callable

from torch import Tensor, nn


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


class _Magnitude(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.abs()


def compact() -> tuple[nn.Sequential, int]:
    """Costs what `small` does and learns shapes sooner: its first layer answers light and dark strokes alike, and
    its last one sees where things are."""

    def halving(inputs: int, outputs: int) -> nn.Module:
        convolution, *rest = _convolution(inputs, outputs).children()
        return nn.Sequential(convolution, nn.MaxPool2d(2), *rest)

    layers = [
        nn.Sequential(
            nn.Conv2d(3, 24, 5, 2, 2, bias=False, padding_mode="replicate"), _Magnitude(), nn.BatchNorm2d(24)
        ),
        halving(24, 48),
        halving(48, 64),
        _convolution(64, 96),
        nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Conv2d(96, 128, 4, bias=False), nn.BatchNorm2d(128), nn.ReLU()),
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


BUILT_IN: dict[str, Callable[[], tuple[nn.Sequential, int]]] = {"small": small, "compact": compact, "lenet": lenet}
