"""Puts the deep images of several sets on one scale, so that a value is as bright in one domain as in another."""

from collections.abc import Sequence
from dataclasses import replace

from data_shards.conversion import LEVELS_FLAG, Conversion, Levels, in_figures
from data_shards.errors import log
from data_shards.grey_levels import Span
from data_shards.image_set import ImageSet
from data_shards.manifest import PackedSet


def on_one_scale(sets: Sequence[ImageSet], levels: Levels | None = None) -> list[ImageSet]:
    """On the scale that the user chose for one of them, else on `levels`, else on that of all their values.

    Values that are far from that scale come from another instrument, and keep their own.
    """
    spans = {pack: span for images in sets for pack in images.packs if (span := pack.span)}
    if not spans:
        return list(sets)
    chosen = next((pack.conversion.levels for pack in spans if pack.conversion.levels != spans[pack].levels()), None)
    shared = chosen or levels or Span.of_set(list(spans.values())).levels()
    apart = [pack for pack in spans if not chosen and not spans[pack].fits(shared) and spans[pack].levels() != shared]
    if apart:
        log.warning(
            "The values of %s (%s) are too far from the others' (%s) to share a scale, so each set keeps its own. "
            "To share one, give %s.",
            *(apart[0].manifest.origin, in_figures(spans[apart[0]][:2]), in_figures(shared), LEVELS_FLAG),
        )
        if not levels:
            return list(sets)

    def scaled(pack: PackedSet) -> PackedSet:
        return pack if pack in apart or pack not in spans else pack.converted(replace(pack.conversion, levels=shared))

    return [replace(images, packs=tuple(map(scaled, images.packs))) for images in sets]


def conversion_of(sets: Sequence[ImageSet], given: Conversion) -> Conversion:
    """For further images that are like the first of these sets, as far as that tells."""
    found = [pack.conversion for images in sets for pack in images.packs]
    return Conversion(
        given.bands or next((one.bands for one in found if one.bands), None),
        next((one.levels for one in found if one.levels), given.levels),
    )
