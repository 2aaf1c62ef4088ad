"""Offers a name for each discovered concept: the phrase of a vocabulary that best finds the concept's images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor

from trainer.adaptation.class_names import are_words, spoken
from trainer.data.phrases import read_phrases
from trainer.words.reader import Reader

VOCABULARY, MOST_WORDS = Path(__file__).with_name("vocabulary.txt"), 20_000
TEMPLATES = ("a photo of {}",)
_FEWEST_IMAGES = 3


def read_vocabulary(file: Path | None, class_names: Sequence[str], reader: Reader) -> list[str]:
    """Ours also has a phrase for each class, since a concept may be what one class alone looks like."""
    phrases = read_phrases(file or VOCABULARY, "--vocabulary", MOST_WORDS)
    reader.check_lengths(phrases, TEMPLATES, f"--vocabulary: {file}")
    likenesses = [f"{spoken(name)}-like" for name in class_names] if not file and are_words(class_names) else []
    return list(dict.fromkeys([*phrases.values(), *likenesses]))


def best_phrases(
    concepts: np.ndarray, images: Tensor, vocabulary: Sequence[str], reader: Reader
) -> dict[int, tuple[str, float]]:
    """By column of `concepts`, which says in which `images` each is present: a phrase of its own, and its AUC."""
    texts = F.normalize(reader.texts(vocabulary, TEMPLATES).mean(1), dim=1)
    # Against the mean phrase, as for concept words. One phrase alone has nothing to stand against.
    scores = (images @ (texts - texts.mean(0) * (len(texts) > 2)).T).double().numpy()
    present, absent = concepts.sum(0)[:, None], (~concepts).sum(0)[:, None]
    areas = (concepts.T @ rankdata(scores, axis=0) - present * (present + 1) / 2) / np.maximum(present * absent, 1)
    # Many phrases rank one class's images first. Of these, the one that stands out most describes it best.
    lifts = concepts.T @ scores / np.maximum(present, 1) - ~concepts.T @ scores / np.maximum(absent, 1)
    merits = np.where(np.minimum(present, absent) >= _FEWEST_IMAGES, (areas - 0.5).clip(0) ** 4 * lifts.clip(0), 0)
    found = {}
    while merits.size and merits.max() > 0:
        concept, phrase = map(int, np.unravel_index(merits.argmax(), merits.shape))
        found[concept], merits[concept], merits[:, phrase] = (vocabulary[phrase], float(areas[concept, phrase])), 0, 0
    return dict(sorted(found.items()))
