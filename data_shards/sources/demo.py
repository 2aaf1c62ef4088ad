"""A small adaptation task that needs no download, made from scikit-learn's handwritten digits and sample photos."""

import numpy as np
from PIL import Image

from data_shards.randomness import Draws, permutation
from data_shards.sources.digits import digit_listing
from data_shards.sources.listing import Listing, Source

PARTS = {"source": slice(0, 800), "target": slice(800, 1400), "test": slice(1400, None)}
_SIDE = 32


def demo_source(part: str) -> Source:
    """`source` is plain digits; `target` and `test` are other digits, blended over photos as MNIST-M's were."""
    return Source(f"demo:{part}", lambda: _read(part), files=lambda: ())


def _read(part: str) -> Listing:
    from sklearn.datasets import load_digits, load_sample_images  # takes a second, so only when packing

    digits = load_digits()
    chosen = permutation(len(digits.target), "demo")[PARTS[part]]
    pixels = np.stack([_enlarged(image) for image in digits.images[chosen]])
    if part != "source":
        patches = _patches(load_sample_images().images, chosen)
        pixels = np.abs(patches.astype(np.int16) - pixels[..., None]).astype(np.uint8)
    return digit_listing(f"demo:{part}", pixels, digits.target[chosen], numbers=chosen)


def _enlarged(image: np.ndarray) -> np.ndarray:
    """An 8 x 8 digit with ink from 0 to 16, enlarged and given a margin."""
    margin = 2
    small = Image.fromarray(np.rint(image * (255 / 16)).astype(np.uint8))
    return np.pad(np.asarray(small.resize((_SIDE - 2 * margin,) * 2, Image.Resampling.BICUBIC)), margin)


def _patches(photos: list[np.ndarray], digits: np.ndarray) -> np.ndarray:
    patches = []
    for which, down, across in Draws(("demo",), digits).uniform("patch", 3):
        photo = photos[int(which * len(photos))]
        top, left = int(down * (photo.shape[0] - _SIDE)), int(across * (photo.shape[1] - _SIDE))
        patches.append(photo[top : top + _SIDE, left : left + _SIDE])
    return np.stack(patches)
