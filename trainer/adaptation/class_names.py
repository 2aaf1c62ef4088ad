"""A second teacher for the target: a text model that reads the class names, once it has proved itself on the source."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import find_kinds
from trainer.adaptation.labelling import Hints
from trainer.errors import InputError

_log = logging.getLogger(__name__)
TEMPLATES = ("a photo of a {}", "a picture of a {}")
_TRIAL_IMAGES, _LEAST_PROOF, _LEAST_SHARE_OF_WORDS = 256, 0.7, 0.8
_MOST_KINDS_A_CLASS = 4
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

    def images(self, images: ImageSet) -> Tensor: ...

    def texts(self, phrases: Sequence[str], templates: Sequence[str]) -> Tensor: ...


class Names(NamedTuple):
    """What the text model makes of the class names."""

    facts: dict[str, Any]
    """For metrics.json: whether they are `used`, and why as a sentence, `said`."""
    meanings: Tensor | None = None
    """[names, classes]: how often a source image that it gives a name to is of each class. None if it has not seen."""
    target: Hints | None = None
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
    names: Sequence[str], source: ImageSet | Tensor | None, target: ImageSet, words: Words, policy: str
) -> Names:
    """`source` is the labelled images or, if they are gone, the `meanings` that they gave."""
    found = _read(names, source, target, words, policy)
    _log.info("%s", found.facts["said"])
    return found


def _read(names: Sequence[str], source: ImageSet | Tensor | None, target: ImageSet, words: Words, policy: str) -> Names:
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
    if problem := words.problem():
        if policy == "always":
            raise InputError(problem)
        _log.warning("%s", problem)
        return unused("the text model could not be loaded")
    began = words.seconds
    prompts = F.normalize(words.texts(list(map(spoken, names)), TEMPLATES).mean(1), dim=1) * words.scale
    if isinstance(source, ImageSet):
        trial = source.subset(_first_of_each(source.labels, int(np.clip(_TRIAL_IMAGES // len(names), 4, 32))))
        answers = (words.images(trial) @ prompts.T).argmax(1)
        meanings = torch.zeros(len(names), len(names))
        meanings.index_put_((answers, torch.tensor(trial.labels)), torch.ones(()), accumulate=True)
    else:
        meanings = torch.zeros(len(names), len(names)) if source is None else source
    accuracy = float(meanings.trace() / meanings.sum().clamp(min=1))
    proof = f"{words.name} names {accuracy:.0%} of {int(meanings.sum()):,} labelled images rightly"
    needed = _LEAST_PROOF + (1 - _LEAST_PROOF) / len(names)
    if policy == "auto" and accuracy < needed:
        facts: dict[str, Any] = {"source_accuracy": accuracy, "seconds": words.seconds - began}
        return unused(f"{proof}, and {needed:.0%} are needed. {_cost(words.seconds - began)}", meanings, **facts)
    # A name that it takes for another class's speaks for that class.
    meant = F.normalize(meanings + _BELIEF * torch.eye(len(names)), p=1, dim=1)
    features = words.images(target)
    said = f"The class names teach too: {proof}. {_cost(words.seconds - began)}."
    facts = {"used": True, "said": said, "source_accuracy": accuracy, "seconds": words.seconds - began}
    return Names(facts, meanings, Hints((features @ prompts.T).softmax(1) @ meant, features))


def _has_finer_kinds(source: ImageSet) -> bool:
    """A name as broad as "waterbird" brings back the background that going by species leaves out."""
    return len(find_kinds(source.labels, source.concepts).classes) >= _MOST_KINDS_A_CLASS * len(source.class_names)


def _cost(seconds: float) -> str:
    if not seconds:
        return "Its features were in the store"
    return f"That took {seconds:,.0f} s, once; --adapt.class_names never saves it"


def _first_of_each(labels: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))
