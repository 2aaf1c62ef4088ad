"""A selection of packed images, with their labels and concepts."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from data_shards.conversion import Conversion, in_figures
from data_shards.errors import BrokenImageError, DataError, NoMemoryError, log, some_of
from data_shards.image_files import decode_stored
from data_shards.manifest import PackedSet
from data_shards.names import positions_of, union


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images by row number. It holds no pixels, and its methods return new sets."""

    packs: tuple[PackedSet, ...] = field(repr=False)
    pack_rows: np.ndarray = field(repr=False)
    """Each image's row among all the packs' images, laid end to end."""
    labels: np.ndarray = field(repr=False)
    """int64 [N]; -1 is unknown."""
    concepts: np.ndarray = field(repr=False)
    """int8 [N, K]; -1 is unknown."""
    class_names: tuple[str, ...]
    concept_names: tuple[str, ...]
    concept_groups: tuple[str, ...]
    """Each concept's group, or its own name if it has none."""

    def __post_init__(self) -> None:
        for array in (self.pack_rows, self.labels, self.concepts):
            array.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageSet, tuple(getattr(self, item.name) for item in fields(self))

    @staticmethod
    def of(pack: PackedSet) -> "ImageSet":
        """All the images of a folder of shards."""
        manifest, columns = pack.manifest, pack.columns
        names = map(tuple, (manifest.class_names, manifest.concept_names, manifest.concept_groups))
        return ImageSet((pack,), np.arange(len(pack)), columns["label"], columns["concepts"], *names)

    @staticmethod
    def empty(class_names: Sequence[str], concept_names: Sequence[str], concept_groups: Sequence[str]) -> "ImageSet":
        """Names without images."""
        rows, concepts = np.empty(0, np.int64), np.empty((0, len(concept_names)), np.int8)
        return ImageSet((), rows, rows, concepts, tuple(class_names), tuple(concept_names), tuple(concept_groups))

    @staticmethod
    def joined(sets: Sequence["ImageSet"]) -> "ImageSet":
        """Several domains as one set, with classes and concepts joined by name."""
        if len(sets) == 1:
            return sets[0]
        class_names = union(images.class_names for images in sets)
        concept_names = union(images.concept_names for images in sets)
        aligned = [images.aligned_to(class_names, concept_names) for images in sets]
        groups = list(concept_names)
        for images, renumbered in zip(sets, aligned, strict=True):
            if 0 < len(images.class_names) < len(class_names):
                absent = np.array(class_names)[np.array(positions_of(class_names, images.class_names)) < 0]
                log.warning("%s lacks classes that other domains have: %s", images.title, some_of(absent.tolist()))
            for k, group in enumerate(renumbered.concept_groups):
                if group != concept_names[k]:
                    groups[k] = group
        starts = np.cumsum([0, *(sum(map(len, images.packs)) for images in sets)])
        return ImageSet(
            tuple(pack for images in sets for pack in images.packs),
            np.concatenate([images.pack_rows + start for images, start in zip(sets, starts, strict=False)]),
            np.concatenate([images.labels for images in aligned]),
            np.concatenate([images.concepts for images in aligned]),
            class_names,
            concept_names,
            tuple(groups),
        )

    def __len__(self) -> int:
        return len(self.pack_rows)

    @property
    def title(self) -> str:
        """What to call the set in a message."""
        return " + ".join(pack.manifest.origin for pack in self.packs)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a result on this set should say about it, such as that its concepts are approximate."""
        return tuple(dict.fromkeys(note for pack in self.packs for note in pack.manifest.notes))

    @cached_property
    def content_ids(self) -> np.ndarray:
        """uint64 [N]: a hash of each original image, equal wherever the same image was packed."""
        return self._column("content_id")

    @cached_property
    def sizes(self) -> np.ndarray:
        """int32 [N, 2]: width and height."""
        return self._column("size")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the images, their order and whatever labels the set carries."""
        digest = hashlib.sha256(json.dumps([self.class_names, self.concept_names]).encode())
        for array in (self.content_ids, self.sizes, self.labels, self.concepts):
            digest.update(array.tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def exclusive_groups(self) -> tuple[str, ...]:
        """The concept groups of which every image has exactly one value, as those of a categorical column do."""

        def is_exclusive(group: str) -> bool:
            values = self.concepts[:, [own == group for own in self.concept_groups]]
            present, is_known = (values == 1).sum(axis=1), (values >= 0).all(axis=1)
            return present.max(initial=0) == 1 and bool(present[is_known].all())

        return tuple(group for group, size in Counter(self.concept_groups).items() if size > 1 and is_exclusive(group))

    def name(self, i: int) -> str:
        """The image's path in its source."""
        pack, row = self.locate(i)
        return pack.name(row)

    def read(self, i: int) -> bytes:
        """The image as stored: a JPEG or a PNG."""
        pack, row = self.locate(i)
        return pack.read(row)

    def image(self, i: int, least_size: tuple[int, int] | None = None) -> Image.Image:
        """The image in RGB. With `least_size`, a width and height, a JPEG may come at a half, quarter or eighth."""
        pack, row = self.locate(i)
        data = pack.read(row)
        try:
            return decode_stored(data, least_size)
        except BrokenImageError as error:
            raise pack.damaged(row, f"it no longer decodes: {error}") from None
        except NoMemoryError as error:
            raise NoMemoryError(f"{pack.name(row)}: {error}") from None

    def locate(self, i: int) -> tuple[PackedSet, int]:
        """The pack that holds an image, and its row there."""
        row = int(self.pack_rows[i])
        for pack in self.packs[:-1]:
            if row < len(pack):
                return pack, row
            row -= len(pack)
        return self.packs[-1], row

    def subset(self, indices: Sequence[int] | np.ndarray) -> "ImageSet":
        """The images at these rows, in this order; or those where a mask is true."""
        rows = np.asarray(indices)
        rows = rows if rows.dtype == bool else rows.astype(np.int64)
        return replace(self, pack_rows=self.pack_rows[rows], labels=self.labels[rows], concepts=self.concepts[rows])

    def without_labels(self) -> "ImageSet":
        """The same images with no labels, no concepts and no names for either."""
        count = len(self)
        return ImageSet(self.packs, self.pack_rows, np.full(count, -1), np.empty((count, 0), np.int8), (), (), ())

    def converted(self, conversion: Conversion) -> "ImageSet":
        """The same images as a model with this conversion sees them."""
        packs = tuple(pack.converted(conversion) for pack in self.packs)
        for old, new in zip(self.packs, packs, strict=True):
            if new is not old and old.span and conversion.levels and not old.span.fits(conversion.levels):
                log.warning(
                    "The values of %s run from %s, and are shown on the model's scale of %s.",
                    *(old.manifest.origin, in_figures(old.span[:2]), in_figures(conversion.levels)),
                )
        return self if packs == self.packs else replace(self, packs=packs)

    def aligned_to(self, class_names: Sequence[str], concept_names: Sequence[str]) -> "ImageSet":
        """Renumbers classes and concepts by name. Concepts that this set lacks become unknown."""
        classes = positions_of(self.class_names, class_names)
        if extra := [name for name, position in zip(self.class_names, classes, strict=True) if position < 0]:
            unused = [name for position, name in enumerate(class_names) if position not in classes]
            raise DataError(
                f"{self.title} has classes that are not among the expected ones: {some_of(extra)}. "
                + (f"Expected and not found: {some_of(unused)}. " if unused else "")
                + "Give a class the same name in every domain, or leave it out."
            )
        columns = positions_of(concept_names, self.concept_names)
        # The appended entries serve the position -1.
        labels = np.array([*classes, -1])[self.labels]
        concepts = np.pad(self.concepts, ((0, 0), (0, 1)), constant_values=-1).take(columns, axis=1)
        groups = tuple(
            self.concept_groups[k] if k >= 0 else name for k, name in zip(columns, concept_names, strict=True)
        )
        return ImageSet(self.packs, self.pack_rows, labels, concepts, tuple(class_names), tuple(concept_names), groups)

    def _column(self, name: str) -> np.ndarray:
        if not self.packs:
            return np.empty(0, np.uint64) if name == "content_id" else np.empty((0, 2), np.int32)
        values = np.concatenate([pack.columns[name] for pack in self.packs])[self.pack_rows]
        values.flags.writeable = False
        return values
