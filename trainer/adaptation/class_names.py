"""A second teacher for the target: a text model that reads the class names, once it has proved itself on the source."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import find_kinds, some_of_each
from trainer.adaptation.labelling import Hints, Teacher
from trainer.errors import InputError

_log = logging.getLogger(__name__)
TEMPLATES = ("a photo of a {}", "a picture of a {}")
_TRIAL_IMAGES, _LEAST_PROOF, _LEAST_SHARE_OF_WORDS = 256, 0.7, 0.8
_FIRST_TRIAL_IMAGES, _STANDARD_ERRORS = 32, 2.5
"""Names that fall short on so few images by so many standard errors are not tried on the others."""
_MOST_KINDS_A_CLASS = 4
_WEIGHT = 2.5
"""Of its logits beside the probe's."""
_BELIEF = 2.0
"""How many images' worth of belief a name starts with, that it means its own class."""


class Words(Protocol):
    """A vision-language model. All ranks make the same calls, and get the same rows of length 1, on the host."""

    name: str
    seconds: float
    """Spent so far on images that were not in the store."""

    @property
    def scale(self) -> float:
        """From cosines to logits."""

    def problem(self) -> str | None:
        """Why the model cannot be had, if it cannot."""

    def read_ahead(self, images: ImageSet) -> None: ...

    def images(self, images: ImageSet) -> Tensor: ...

    def texts(self, phrases: Sequence[str], templates: Sequence[str]) -> Tensor: ...


class Names(NamedTuple):
    """What the text model makes of the class names."""

    facts: dict[str, Any]
    """For metrics.json: whether they are `used`, and why as a sentence, `said`."""
    meanings: Tensor | None = None
    """[names, classes]: how often a source image that it gives a name to is of each class. None if it has not seen."""
    teacher: Teacher | None = None
    """If they are used."""


def spoken(name: str) -> str:
    """`001.Black_footed_Albatross` is spoken as `Black footed Albatross`, and `n02084071-dog` as `dog`."""
    return re.sub(r"^[a-z]?\d+[.\-_ ]+(?=\D)", "", name).replace("_", " ")


def are_words(names: Sequence[str]) -> bool:
    """Whether most names still differ without their numbers and single Latin letters."""
    words = [tuple(re.findall(r"[^\W\d_]{2,}|[^\W\da-z_]", name.casefold())) for name in names]
    counts = Counter(words)
    return sum(bool(own) and counts[own] == 1 for own in words) >= _LEAST_SHARE_OF_WORDS * len(names)


def read_class_names(
    names: Sequence[str],
    source: ImageSet | Tensor | None,
    target: ImageSet,
    words: Words,
    policy: str,
    is_far: Callable[[], bool] = lambda: False,
) -> Names:
    """`source` is the labelled images or, if they are gone, the `meanings` that they gave."""
    found = _read(names, source, target, words, policy, is_far)
    _log.info("%s", found.facts["said"])
    return found


def _read(
    names: Sequence[str],
    source: ImageSet | Tensor | None,
    target: ImageSet,
    words: Words,
    policy: str,
    is_far: Callable[[], bool],
) -> Names:
    def unused(reason: str, meanings: Tensor | None = None, **facts: Any) -> Names:
        return Names({"used": False, "said": f"The class names are not used: {reason}.", **facts}, meanings)

    if policy == "never":
        return unused("adapt.class_names is never", source if isinstance(source, Tensor) else None)
    if policy == "auto" and not are_words(names):
        return unused(f"names such as {names[0][:40]!r} and {names[-1][:40]!r} do not describe their classes")
    if source is None and policy == "auto":
        return unused("they were not tried on the source, whose images are gone")
    if policy == "auto" and isinstance(source, ImageSet) and _has_finer_kinds(source):
        return unused("the concept labels split the classes into finer kinds, which are safer to go by")
    # There a trial on the source says little of the target: 76% of aerial photos were named, and 46% of satellite ones.
    if policy == "auto" and isinstance(source, ImageSet) and is_far():
        return unused("the images are unlike the web photos that a text model knows")
    if problem := words.problem():
        raise InputError(f"{problem} --adapt.class_names never does without it.")
    began, needed = words.seconds, _LEAST_PROOF + (1 - _LEAST_PROOF) / len(names)
    prompts = F.normalize(words.texts(list(map(spoken, names)), TEMPLATES).mean(1), dim=1) * words.scale
    if isinstance(source, ImageSet):
        meanings = _trial(source, words, prompts, needed if policy == "auto" else 0)
    else:
        meanings = torch.zeros(len(names), len(names)) if source is None else source
    accuracy = _accuracy(meanings)
    proof = f"{words.name} names {accuracy:.0%} of {int(meanings.sum()):,} labelled images rightly"
    if policy == "auto" and accuracy < needed:
        facts: dict[str, Any] = {"source_accuracy": accuracy, "seconds": words.seconds - began}
        return unused(f"{proof}, and {needed:.0%} are needed. {_cost(words.seconds - began)}", meanings, **facts)
    # A name that it takes for another class's speaks for that class.
    meant = F.normalize(meanings + _BELIEF * torch.eye(len(names)), p=1, dim=1)

    def ask(images: ImageSet) -> Hints:
        features = words.images(images)
        return Hints((features @ prompts.T).softmax(1) @ meant, features, _WEIGHT)

    words.read_ahead(target)  # now, while one decoding can serve the backbone too
    said = f"The class names teach too: {proof}. {_cost(words.seconds - began)}."
    return Names(
        {"used": True, "said": said, "source_accuracy": accuracy, "seconds": words.seconds - began}, meanings, ask
    )


def _trial(source: ImageSet, words: Words, prompts: Tensor, needed: float) -> Tensor:
    """`Names.meanings`."""
    classes = len(prompts)
    for count in (max(1, _FIRST_TRIAL_IMAGES // classes), int(np.clip(_TRIAL_IMAGES // classes, 4, 32))):
        trial = source.subset(some_of_each(source.labels, source.content_ids, 0, count))
        answers = (words.images(trial) @ prompts.T).argmax(1)
        meanings = torch.zeros(classes, classes)
        meanings.index_put_((answers, torch.tensor(trial.labels)), torch.ones(()), accumulate=True)
        if _accuracy(meanings) < needed - _STANDARD_ERRORS * math.sqrt(needed * (1 - needed) / len(trial)):
            break
    return meanings


def _accuracy(meanings: Tensor) -> float:
    return float(meanings.trace() / meanings.sum().clamp(min=1))


def _has_finer_kinds(source: ImageSet) -> bool:
    """A name as broad as "waterbird" brings back the background that going by species leaves out."""
    return len(find_kinds(source.labels, source.concepts).classes) >= _MOST_KINDS_A_CLASS * len(source.class_names)


def _cost(seconds: float) -> str:
    if not seconds:
        return "Its features were in the store"
    return f"That took {seconds:,.0f} s, and is cached. To skip it, add `--adapt.class_names never`"
