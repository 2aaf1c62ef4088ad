"""How the target differs from the source, in figures and in words. It reads no target label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from data_shards import ImageSet
from trainer.adaptation.appearance import Appearance

_COLOUR, _FACTOR, _SHARE = 0.04, 1.15, 0.1
"""Smaller differences are not worth a word."""
_TINTS = ("redder", "yellower", "greener", "more cyan", "bluer", "more purple")


def differences(source: ImageSet, target: ImageSet, answers: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """For `adaptation.domains` in metrics.json. `answers` are the model's classes for a fair sample of the target."""
    ours, theirs = Appearance.of(source), Appearance.of(target)
    shares = [np.bincount(labels, minlength=len(names)) / len(labels) for labels in (source.labels, answers)]
    described = {
        domain: {
            "colour": list(look.colours.mean),
            "contrast": round(float(np.mean(look.colours.spread)), 3),
            "sharpness": look.sharpness,
            "scale": look.scale,
            "pixels": look.pixels,
            "shares": dict(zip(names, own.round(4).tolist(), strict=True)),
        }
        for domain, look, own in zip(("source", "target"), (ours, theirs), shares, strict=True)
    }
    looks = _looks(ours, theirs)
    said = f"The target is {_listed(looks)}." if looks else "Colour, sharpness and scale are alike."
    most = int(np.abs(shares[1] - shares[0]).argmax())
    if abs(shares[1][most] - shares[0][most]) >= _SHARE:
        said += f" {names[most]!r} seems to be {shares[1][most]:.0%} of it, and is {shares[0][most]:.0%} of the source."
    return described | {"said": said}


def _looks(source: Appearance, target: Appearance) -> list[str]:
    red, green, blue = change = np.subtract(target.colours.mean, source.colours.mean)
    chroma = complex(red - (green + blue) / 2, (green - blue) * 0.75**0.5)
    found = [("darker", "brighter")[int(change.mean() > 0)]] * bool(abs(change.mean()) >= _COLOUR)
    found += [_TINTS[round(np.angle(chroma) / np.pi * 3) % 6]] * (abs(chroma) >= _COLOUR)
    for factor, less, more in (
        (sum(target.colours.spread) / sum(source.colours.spread), "lower in contrast", "higher in contrast"),
        (target.sharpness / source.sharpness, "softer", "sharper"),
        (target.scale / source.scale, "finer in its structures", "coarser in its structures"),
    ):
        found += [less] * (factor <= 1 / _FACTOR) + [more] * (factor >= _FACTOR)
    return found


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
