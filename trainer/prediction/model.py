"""A stored model that predicts, explains, takes interventions and is scored."""

import contextlib
import functools
import logging
import math
import numbers
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards import Batch, DataError, ImageSet, eval_batches, eval_pixels, find_images, load_image, open_images
from data_shards.errors import NoMemoryError
from data_shards.image_files import upright_rgb
from data_shards.layout import AUTOMATIC, Layout
from data_shards.loaders.reduced import least_size
from data_shards.names import positions_of
from trainer.adaptation.kinds import fair_sample
from trainer.config import TEXT_MODEL
from trainer.data.splits import settle_overlap, warn_of_foreign_concepts
from trainer.errors import InputError, nearest
from trainer.evaluation.interventions import intervention_curves
from trainer.evaluation.looks import with_features
from trainer.evaluation.metrics import score
from trainer.evaluation.outputs import Outputs, outputs_of
from trainer.evaluation.prototypes import Prototype, Strongest, most_relevant
from trainer.features.computing import BATCH
from trainer.features.table import FeaturePass, FeatureTable
from trainer.models.categories import OneValueAColumn, with_one_value_a_column
from trainer.models.classifier import Classifier, Prediction
from trainer.plumbing.progress import progress
from trainer.storage.extras import FAMILIAR, read_extra
from trainer.storage.model import Description, Verdict
from trainer.storage.names import Suggestion, read_names, read_suggestions, write_names, write_suggestions
from trainer.storage.opening import open_model
from trainer.storage.run_folder import holds_run, read_metrics
from trainer.trust.familiarity import Familiarity
from trainer.words.reader import Reader

Picture = str | os.PathLike[str] | Image.Image
Images = ImageSet | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
BATCH_SIZE, _BATCHES_AHEAD = 64, 3
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    label: str
    confidence: float
    probabilities: dict[str, float]
    concepts: dict[str, float]
    """Each concept's probability, or its activation if the model's concepts are not probabilities."""
    categories: dict[str, str]
    """The likeliest value of each categorical column. The probabilities of its concepts add up to 1."""


@dataclass(frozen=True)
class Explanation:
    label: str
    confidence: float
    logit: float
    concepts: dict[str, float]
    contributions: dict[str, float]
    """What each concept gives to the logit, largest first."""
    bias: float | None
    """With a linear head, the contributions and this add up to the logit. Otherwise it is None, and a contribution is
    how far the logit falls when that concept alone is set to 0."""
    most_relevant: str
    """The concept that gives most, among those that the model finds in the image."""
    categories: dict[str, str]


@dataclass(frozen=True)
class Answered:
    """One batch of loose images."""

    pictures: list[Picture]
    """Those that could be read."""
    answers: list[Answer]
    unfamiliar: list[float]
    """Empty unless it was asked for."""
    unreadable: list[DataError]


class StoredModel:
    def __init__(self, model: Classifier, description: Description, folder: Path, device: torch.device) -> None:
        self.model = with_one_value_a_column(model.to(device), list(description.categories.values()))
        self.description, self.folder, self.device = description, folder, device
        self.view = description.view.at(description.spec.image_size)

    @classmethod
    def open(cls, path: str | os.PathLike[str], device: str | None = None, method: str | None = None) -> Self:
        """`method` is needed for a run of a user's own method, whose code is never imported unasked."""
        return cls(*open_model(Path(path).expanduser(), method), _device(device))

    @property
    def run_dir(self) -> Path:
        return self.folder.parent if self.folder.name == "model" else self.folder

    @property
    def has_run(self) -> bool:
        """False for a model folder that was copied out of its run."""
        return holds_run(self.run_dir)

    def __fspath__(self) -> str:
        return str(self.run_dir)

    def __repr__(self) -> str:
        return f"<{self.description.method} model of step {self.description.step}, in {self.run_dir}>"

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return read_metrics(self.run_dir)

    @property
    def verdict(self) -> Verdict | None:
        """What the run made of its target. A run without one has none."""
        return self.description.verdict

    def warn_if_poor(self) -> None:
        if self.verdict and self.verdict.verdict == "poor":
            _log.warning(
                "This model's verdict on its target was poor. %s %s", self.verdict.summary, self.verdict.advice
            )

    @property
    def categories(self) -> dict[str, dict[str, str]]:
        """For each categorical column, its values and the concepts that stand for them."""
        if not isinstance(self.model, OneValueAColumn):
            return {}
        names = self.model.concept_names
        return {
            column: {names[k].partition("::")[2].strip() or names[k]: names[k] for k in places}
            for column, places in self.description.categories.items()
        }

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.spec.class_names

    @property
    def concept_names(self) -> tuple[str, ...]:
        """With the names that the user has given."""
        return tuple(self.description.given_names.get(name, name) for name in self.model.concept_names)

    @property
    def suggested_names(self) -> dict[str, Suggestion]:
        """The stored offers, for the discovered concepts that the user has not named."""
        offers = read_suggestions(self.folder, self.description.weights_sha256)
        return {name: offers[name] for name in self.concept_names if name in offers}

    def predict(self, images: Picture | Iterable[Picture]) -> list[Answer]:
        """One answer per image, for files, folders or PIL images."""
        self.warn_if_poor()
        return [answer for batch in self._all_answered(images) for answer in batch.answers]

    def in_batches(self, pictures: Sequence[Picture]) -> list[Sequence[Picture]]:
        size = BATCH.get(self.device.type, BATCH["cpu"])
        return [pictures[start : start + size] for start in range(0, len(pictures), size)]

    def answer_batches(self, batches: Sequence[Sequence[Picture]], unfamiliar: bool = False) -> Iterator[Answered]:
        """Every answer for a loose image comes from here. Images are decoded while the model works."""
        for pictures, decoded in zip(batches, self._decoded(batches), strict=True):
            read = [(one, own) for one, own in zip(pictures, decoded, strict=True) if isinstance(own, Tensor)]
            answers: list[Answer] = []
            scores: list[float] = []
            if read:
                pixels = torch.cat([pixels for _, pixels in read]).to(self.device)
                with torch.no_grad():
                    prediction, scores = (
                        self.predict_with_unfamiliar(pixels) if unfamiliar else (self.model(pixels), [])
                    )
                answers = self.answers(prediction)
            errors = [error for error in decoded if isinstance(error, DataError)]
            yield Answered([picture for picture, _ in read], answers, scores, errors)

    @torch.no_grad()
    def explain(self, image: Picture, label: str | None = None) -> Explanation:
        """Why the model gives `label`, by default its own answer, the logit that it does."""
        code = self._code(image)
        prediction = self.model.decide(code)
        (answer,) = self.answers(prediction)
        label = answer.label if label is None else str(label)
        column = _position(label, self.class_names, "class")
        label = self.class_names[column]
        contributions, bias = self.model.contributions(code, column)
        by_name = zip(self.concept_names, contributions.tolist(), strict=True)
        return Explanation(
            label,
            answer.probabilities[label],
            float(prediction.logits[0, column]),
            answer.concepts,
            dict(sorted(by_name, key=lambda pair: -pair[1])),
            None if bias is None else float(bias),
            self.concept_names[most_relevant(self.model, prediction.concepts[0], contributions)],
            answer.categories,
        )

    @torch.no_grad()
    def intervene(self, image: Picture, concepts: Mapping[str, float | str]) -> Answer:
        """The answer when the named concepts take these values and the others keep the model's own.

        A categorical column takes the name of a value. What one of its concepts is given, its others give up.
        """
        code = self._code(image)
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
            chosen = _position(str(given), tuple(values), f"value of {name}")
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

    @torch.no_grad()
    def prototypes(self, images: Images, count: int = 5) -> dict[str, list[Prototype]]:
        """For each concept, the images that show it most strongly. Memory does not grow with the set."""
        images = self.image_set(images)
        strongest = Strongest(count, len(self.concept_names))
        for batch in self.pass_over(images):
            strongest.add(self.model(batch.views["eval"]).concepts.cpu().numpy(), batch.index.cpu().numpy())
        return dict(zip(self.concept_names, strongest.prototypes(images), strict=True))

    def name_concepts(self, names: Mapping[str, str]) -> None:
        """Rename discovered concepts, and store the names in the model's folder."""
        given = self.description.given_names | read_names(self.folder)
        for old, new in names.items():
            column = self.concept_column(old)
            if column < self.model.labelled_concepts:
                raise InputError(f"{old!r} is named by the training data. Only discovered concepts can be renamed.")
            given[self.model.concept_names[column]] = new.strip()
        renamed = [given.get(name, name) for name in self.model.concept_names]
        for name in renamed:
            if not name or renamed.count(name) > 1:
                raise InputError(f"Every concept needs a name of its own, and {name!r} is not one.")
        write_names(self.folder, given)
        self.description = self.description.model_copy(update={"given_names": given})

    def suggest_names(
        self, images: Images, vocabulary: str | os.PathLike[str] | None = None, text_model: str | Reader | None = None
    ) -> dict[str, Suggestion]:
        """Find and store an offer for each discovered concept, by some of these images and a file of phrases."""
        from trainer.words.naming import best_phrases, read_vocabulary

        first = self.model.labelled_concepts
        if first == len(self.concept_names):
            raise InputError(f"{self.run_dir} has no discovered concepts to name.")
        text_model = text_model or self.description.text_model or TEXT_MODEL
        reader = text_model if isinstance(text_model, Reader) else Reader(text_model, FeaturePass(self.device))
        phrases = read_vocabulary(None if vocabulary is None else Path(vocabulary), self.class_names, reader)
        phrases = [phrase for phrase in phrases if phrase not in self.concept_names]
        images = fair_sample(self.image_set(images).without_labels(), max(300, 15 * len(self.class_names)))
        values = self.outputs(images).concepts[:, first:]
        present = values >= (0.5 if self.model.concepts_are_probabilities else np.quantile(values, 0.8, axis=0))
        found = best_phrases(present, reader.images(images), phrases, reader)
        offers = {
            self.model.concept_names[first + k]: Suggestion(name=name, fit=fit) for k, (name, fit) in found.items()
        }
        write_suggestions(self.folder, self.description.weights_sha256, offers)
        return self.suggested_names

    def unfamiliar(self, images: Picture | Iterable[Picture]) -> list[float]:
        """For each image, from 0 to 1: higher the less it is like any class."""
        return [value for batch in self._all_answered(images, unfamiliar=True) for value in batch.unfamiliar]

    def predict_with_unfamiliar(self, pixels: Tensor) -> tuple[Prediction, list[float]]:
        prediction, _, unit = with_features(self.model, pixels)
        if self._familiarity is None:
            return prediction, (1 - prediction.logits.softmax(1).amax(1)).tolist()
        return prediction, self._familiarity.unfamiliar(unit).tolist()

    @functools.cached_property
    def _familiarity(self) -> Familiarity | None:
        if tensors := read_extra(self.folder, self.description, FAMILIAR):
            return Familiarity(**tensors)
        _log.warning(
            "This model keeps no record of its classes' looks, so `unfamiliar` is only 1 - confidence, which tells "
            "little. Run its training command again to add one; that does not train it anew."
        )
        return None

    def concept_column(self, name: str) -> int:
        return _position(name, self.concept_names, "concept")

    def intervention_curves(self, images: Images) -> dict[str, Any]:
        """Class and concept accuracy as more and more concepts are set to their true values."""
        images, _ = self.scorable(self.image_set(images))
        if not (self.model.class_reads_concepts and self.model.labelled_concepts and (images.concepts >= 0).any()):
            raise InputError("Interventions need a model with labelled concepts, and images with concept labels.")
        return intervention_curves(self.model, self.pass_over(images), self.description.spec.concept_groups)

    def evaluate(self, images: Images) -> dict[str, Any]:
        """The scores of metrics.json, on the images that have a class label. A method's `own_scores` need its run."""
        images = self.image_set(images)
        warn_of_foreign_concepts(images, self.description.spec.concept_names)
        images, overlap = self.scorable(images)
        return score(self.outputs(images), images, self.model) | overlap

    def scorable(self, images: ImageSet) -> tuple[ImageSet, dict[str, int]]:
        """The labelled images that may be scored, and counts of those among them that trained the model."""
        images = self.aligned(images)
        images = images.subset(np.flatnonzero(images.labels >= 0))
        if not len(images):
            raise InputError(f"{images.title} has no class labels to score against. Use `predict` for such images.")
        few_shot = np.array(self.description.few_shot_images, np.uint64)
        if self.description.few_shot_count > len(few_shot):
            _log.warning(
                "%d labelled target images trained or chose this model, and only its run's folder knows which. If they "
                "are among these, the scores are too high: give the whole run, or other images.",
                self.description.few_shot_count,
            )
        source = np.frombuffer(self.description.source_images, np.uint64)
        return settle_overlap(images, few_shot, self.description.drop_few_shot_images, source)

    def image_set(self, images: Images, layout: Layout = AUTOMATIC, **options: Any) -> ImageSet:
        """Opens anything that `pack` reads, with the options of `open_images`."""
        if isinstance(images, ImageSet):
            return images.converted(self.description.conversion)
        specs = [images] if isinstance(images, str | os.PathLike) else images
        layout = layout.knowing(self.class_names)  # so that a table's NA or -1 can be one of them
        conversion = self.description.conversion
        return open_images([os.fspath(spec) for spec in specs], layout=layout, conversion=conversion, **options)

    def aligned(self, images: ImageSet) -> ImageSet:
        """The set, numbered as this model's classes and labelled concepts are."""
        return self.image_set(images).aligned_to(self.class_names, self.description.spec.concept_names)

    @torch.no_grad()
    def outputs(self, images: ImageSet) -> Outputs:
        return outputs_of(self.model, self.pass_over(images))

    def pass_over(self, images: ImageSet) -> Iterator[Batch]:
        """A model that was trained on stored features reads and fills the same store."""
        images = self.image_set(images)
        if self.description.stored_features and len(images):
            table = FeatureTable(self.model.first_backbone(), self.view, [images], FeaturePass(self.device))
            batches = table.batches(images, BATCH_SIZE)
        else:
            batches = eval_batches(images, self.view, BATCH_SIZE, device=self.device)
        with progress("images", len(images)) as advance:
            for batch in batches:
                yield batch
                advance(len(batch))

    def pixels(self, image: Picture) -> Tensor:
        """The model's input for one image: [1, 3, size, size] in 0..1, on the CPU."""
        return eval_pixels([self.picture(image, least_size([self.view]))], self.view)

    def picture(self, image: Picture, least: tuple[int, int] | None = None) -> Image.Image:
        """In RGB, with the scale and the bands that the model was trained on."""
        if isinstance(image, Image.Image):
            return upright_rgb(image, self.description.conversion)
        if not isinstance(image, str | os.PathLike):
            raise InputError(f"Give a path or a PIL image, not {type(image).__name__}.")
        return load_image(Path(image), self.description.conversion, least_size=least)

    def answers(self, prediction: Prediction) -> list[Answer]:
        answers, names, columns = [], self.concept_names, self.categories
        for row, values in zip(prediction.logits.softmax(1).tolist(), prediction.concepts.tolist(), strict=True):
            probabilities, concepts = (
                dict(zip(self.class_names, row, strict=True)),
                dict(zip(names, values, strict=True)),
            )
            label = max(probabilities, key=probabilities.__getitem__)
            categories = {name: max(own, key=lambda value: concepts[own[value]]) for name, own in columns.items()}
            answers.append(Answer(label, probabilities[label], probabilities, concepts, categories))
        return answers

    def _code(self, image: Picture) -> Tensor:
        if not self.model.class_reads_concepts:
            raise InputError(
                f"A {self.description.method} model does not decide through concepts, so it has none to show or set."
            )
        return self.model.encode(self.pixels(image).to(self.device))

    def _all_answered(self, images: Picture | Iterable[Picture], unfamiliar: bool = False) -> Iterator[Answered]:
        given = [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)
        pictures: list[Picture] = []
        for item in given:
            pictures += find_images([Path(item)]) if isinstance(item, str | os.PathLike) else [item]
        with progress("images", len(pictures)) as advance:
            for batch in self.answer_batches(self.in_batches(pictures), unfamiliar):
                if batch.unreadable:
                    raise batch.unreadable[0]
                yield batch
                advance(len(batch.pictures))

    def _decoded(self, batches: Sequence[Sequence[Picture]]) -> Iterator[list[Tensor | DataError]]:
        def decode(picture: Picture) -> Tensor | DataError:
            try:
                return self.pixels(picture)
            except NoMemoryError:
                raise
            except DataError as error:
                return error

        pool, started = ThreadPoolExecutor(joblib.cpu_count()), deque[Iterator[Tensor | DataError]]()
        try:
            for batch in batches:
                started.append(pool.map(decode, batch))
                if len(started) > _BATCHES_AHEAD:
                    yield list(started.popleft())
            yield from map(list, started)
        finally:
            pool.shutdown(cancel_futures=True)


def _position(name: str, names: tuple[str, ...], kind: str) -> int:
    if (place := positions_of([name], names)[0]) < 0:
        hint = nearest(name, names) or f" It has {', '.join(names[:12]) or 'none'}{', ...' * (len(names) > 12)}."
        raise InputError(f"The model has no {kind} {name!r}.{hint}")
    return place


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"This machine has no GPU {name!r}. Use --device cpu.")
    return device
