"""Brings colours into sRGB, which is what backbones were trained on."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_PROBE = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).transpose(1, 2, 0).astype(np.uint8)
_ROUNDING = 2


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """The image itself if its profile is absent, unusable or sRGB under any name."""
    if not profile or image.mode not in ("RGB", "RGBA", "CMYK", "P"):
        return image
    mode = "RGBA" if image.mode == "P" else image.mode
    transform = _transform(profile, mode)
    return transform.apply(image.convert(mode)) if transform else image


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB" if mode == "CMYK" else mode)
    except ImageCms.PyCMSError:  # viewers, too, show such a file as if it had no profile
        return None
    if mode == "CMYK":
        return transform
    moved = np.asarray(transform.apply(Image.fromarray(_PROBE).convert(mode)))[..., :3].astype(int) - _PROBE
    return transform if np.abs(moved).max() > _ROUNDING else None
