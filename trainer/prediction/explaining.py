"""What each concept gives to an answer, and the answer when concepts are corrected."""

import contextlib
import io
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards.loose import names_many
from data_shards.names import positions_of
from data_shards.sources.in_memory import is_one_image
from trainer.errors import InputError
from trainer.evaluation.effects import effects_on_one
from trainer.evaluation.prototypes import most_relevant
from trainer.prediction.answering import Answering
from trainer.prediction.answers import Answer, Explanation, Explanations, Picture, Pictures, Subject
from trainer.prediction.opened import position_of

_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_THUMBNAIL_SIDE = 160


class Explaining(Answering):
    @torch.no_grad()
    def explain(self, image: Pictures, label: str | None = None) -> Any:
        """Why the model gives `label`, by default its own answer, the logit that it does.

        One image gives an `Explanation`. A folder, a list, a batch or a data set gives `Explanations`, a list of them.
        """
        self._check_reads_concepts()
        column = None if label is None else position_of(str(label), self.class_names, "class")
        found = Explanations()
        for pictures, pixels in self.pixel_batches(image):
            for picture, own, code in zip(pictures, pixels, self.model.encode(pixels), strict=True):
                found.append(self._explanation(code[None], column, str(picture), _thumbnail(own)))
        is_one = is_one_image(image) and not (isinstance(image, str | os.PathLike) and names_many(image))
        return found[0] if is_one else found

    def _explanation(self, code: Tensor, column: int | None, name: str, thumbnail: bytes) -> Explanation:
        prediction = self.model.decide(code)
        (answer,) = self.answers(prediction)
        column = self.class_names.index(answer.label) if column is None else column
        label = self.class_names[column]
        contributions, bias = self.model.contributions(code, column)
        effects = effects_on_one(self.model, code, column) if self.model.concepts_are_probabilities else contributions

        def largest_first(values: Tensor) -> dict[str, float]:
            return dict(sorted(zip(self.concept_names, values.tolist(), strict=True), key=lambda pair: -pair[1]))

        return Explanation(
            label,
            answer.probabilities[label],
            float(prediction.logits[0, column]),
            answer.concepts,
            largest_first(contributions),
            None if bias is None else float(bias),
            largest_first(effects),
            self.concept_names[most_relevant(self.model, prediction.concepts[0], effects)],
            answer.categories,
            Subject(name, thumbnail, self.model.concepts_are_probabilities),
        )

    @torch.no_grad()
    def intervene(self, image: Picture, concepts: Mapping[str, float | str]) -> Answer:
        """The answer when the named concepts take these values and the others keep the model's own.

        A categorical column takes the name of a value. What one of its concepts is given, its others give up.
        """
        self._check_reads_concepts()
        code = self.model.encode(self.pixels(image).to(self.device))
        override = torch.zeros(1, len(self.concept_names), device=self.device)
        mask = torch.zeros_like(override, dtype=torch.bool)
        for given in concepts.items():
            column, value = self._setting(*given)
            if mask[0, column] and override[0, column] != value:
                raise InputError(f"The concept {self.concept_names[column]!r} is given two values. Give it one.")
            override[0, column], mask[0, column] = value, True
        for name in self.categories:
            places = self.description.categories[name]
            total = float(override[0, places].sum())
            if total > 1.001 or (total < 0.999 and mask[0, places].all()):
                raise InputError(
                    f"{name!r} has exactly one value, and those given add up to {total:g}. "
                    f"Name one, as in {name}={next(iter(self.categories[name]))}."
                )
        return self.answers(self.model.decide(code, override, mask))[0]

    def _setting(self, name: str, given: float | str) -> tuple[int, float]:
        """A concept's place and its value."""
        if name not in self.concept_names and (place := positions_of([name], [*self.categories])[0]) >= 0:
            values = [*self.categories.values()][place]
            chosen = position_of(str(given), tuple(values), f"value of {name}")
            return self.concept_column([*values.values()][chosen]), 1.0
        column, value = self.concept_column(name), given
        if isinstance(given, str):
            with contextlib.suppress(ValueError):
                value = float(_WORDS.get(given.lower(), given))
        is_number = isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
        if not is_number or (self.model.concepts_are_probabilities and not 0 <= float(value) <= 1):
            wanted = "a value from 0 to 1" if self.model.concepts_are_probabilities else "a finite number"
            raise InputError(f"The concept {name!r} needs {wanted}, yes or no, not {given!r}.")
        return column, float(value)

    def _check_reads_concepts(self) -> None:
        if not self.model.class_reads_concepts:
            raise InputError(
                f"A {self.description.method} model does not decide through concepts, so it has none to show or set."
            )


def _thumbnail(pixels: Tensor) -> bytes:
    image = Image.fromarray((pixels * 255).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy())
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
