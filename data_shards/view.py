"""The one description of a view that every loader follows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

MAX_VIEW_SIZE = 4096


@dataclass(frozen=True)
class View:
    """How an image becomes a square of pixels. The defaults are the evaluation view, with no randomness.

    The steps run in this order: crop and resize, flip, warp, colour jitter, greyscale, blur, random convolution,
    noise, erasing.
    """

    size: int = 224
    """Side of the result, in pixels."""
    crop_fraction: float = 1.0
    """Side of the crop as a share of the image's shorter side; 0.875 is "resize to 256, crop 224"."""
    squash: bool = False
    """Squash the image to a square before cropping, so that no long edge is cut off."""
    random_crop: bool = False
    """Take the crop at a random place instead of the centre."""
    scale: tuple[float, float] | None = None
    """Range of the area share of a random resized crop, which then replaces the crop above."""
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    """Range of the random resized crop's width over its height."""
    flip: float = 0.0
    """Probability of a left-right flip."""
    rotate: float = 0.0
    """Largest rotation either way, in degrees."""
    translate: float = 0.0
    """Largest shift along each axis, as a share of the side."""
    zoom: float = 0.0
    """Largest change of magnification either way, as a share."""
    shear: float = 0.0
    """Largest horizontal shear either way, in degrees."""
    jitter: float = 0.0
    """Probability of colour jitter, at the four strengths below."""
    brightness: float = 0.0
    """Jitter multiplies the brightness by a factor within this distance of 1."""
    contrast: float = 0.0
    """Jitter multiplies the contrast by a factor within this distance of 1."""
    saturation: float = 0.0
    """Jitter multiplies the saturation by a factor within this distance of 1."""
    hue: float = 0.0
    """Jitter turns the hue by up to this share of the colour circle, at most 0.5."""
    greyscale: float = 0.0
    """Probability of dropping the colour."""
    blur: float = 0.0
    """Probability of a Gaussian blur."""
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    """Range of the blur's standard deviation, in pixels of the result."""
    convolve: float = 0.0
    """Probability of a random convolution, which keeps shapes and redraws colour, polarity and texture."""
    noise: float = 0.0
    """Probability of smooth noise at three scales, up to about as strong as the image's own contrast."""
    erase: float = 0.0
    """Largest side of a square of the mean colour that hides a random part, as a share of the side."""

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or not 1 <= self.size <= MAX_VIEW_SIZE:
            raise ValueError(f"size must be a whole number from 1 to {MAX_VIEW_SIZE}, not {self.size}")
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction}")
        for name, highest in _HIGHEST.items():
            if not 0 <= getattr(self, name) <= highest:
                raise ValueError(f"{name} must be from 0 to {highest}, not {getattr(self, name)}")
        for name, highest in _HIGHEST_OF_RANGE.items():
            if (pair := getattr(self, name)) is None and name == "scale":
                continue
            if len(pair) != 2 or not 0 < pair[0] <= pair[1] <= highest:
                raise ValueError(f"{name} must be [low, high] with 0 < low <= high <= {highest}, not {list(pair)}")
            object.__setattr__(self, name, tuple(pair))  # a list from YAML would make the view unhashable
        if self.jitter and not (self.brightness or self.contrast or self.saturation or self.hue):
            raise ValueError("jitter does nothing unless brightness, contrast, saturation or hue is above 0")

    @property
    def has_fixed_crop(self) -> bool:
        """Whether an image is cropped the same way every time."""
        return self.scale is None and not self.random_crop

    @property
    def warps(self) -> bool:
        """Whether the view rotates, shifts, zooms or shears."""
        return bool(self.rotate or self.translate or self.zoom or self.shear)

    @property
    def blur_radius(self) -> int:
        """Pixels that the widest blur reaches on each side: three standard deviations."""
        return math.ceil(3 * self.blur_sigma[1])


class Colours(NamedTuple):
    """Of a domain's pixels, from 0 to 1, for red, green and blue."""

    mean: tuple[float, ...]
    spread: tuple[float, ...]


@dataclass(frozen=True)
class RestyledView(View):
    """Makes one domain's images look like another's. Its fields are measured on the images, and are no settings.

    The colours change after the blur.
    """

    turns: int = 1
    """The image is turned by a random multiple of 360 / `turns` degrees."""
    magnify: tuple[float, float] = (1.0, 1.0)
    """Range of the magnification, drawn evenly in its logarithm."""
    colours: tuple[Colours, Colours] | None = None
    """Each channel's mean and spread move from the first's to the second's."""
    tint: float = 0.0
    """How far the channels are mixed, stretched and shifted at random meanwhile, in units of their spread."""

    @property
    def warps(self) -> bool:
        return super().warps or self.turns > 1 or self.magnify != (1, 1)


_HIGHEST = {
    **dict.fromkeys(("flip", "translate", "jitter", "greyscale", "blur", "convolve", "noise", "erase"), 1),
    **dict.fromkeys(("brightness", "contrast", "saturation"), 10),
    "rotate": 180,
    "zoom": 0.9,
    "shear": 80,
    "hue": 0.5,
}
_HIGHEST_OF_RANGE = {"scale": 1, "ratio": 100, "blur_sigma": 32}
