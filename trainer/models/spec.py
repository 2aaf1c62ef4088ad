"""What it takes to build a model again, without its training data."""

from dataclasses import dataclass
from typing import Any

from trainer.config import Network


@dataclass(frozen=True)
class ModelSpec:
    backbone: str
    image_size: int
    class_names: tuple[str, ...]
    concept_names: tuple[str, ...]
    """The concepts that the source has labels for. A model may discover more."""
    concept_groups: tuple[str, ...]
    network: Network
    architecture: dict[str, Any] | None = None
    """Set where stored weights will follow, so that no published ones are needed: a transformers backbone's own
    configuration, and {} for any other."""
    word_concepts: tuple[str, ...] = ()
    """Those of `concept_names` that a text model labelled, wherever the source's table did not."""
    frozen: bool = False
    """The backbone will not be trained, which saves looking for its unused weights."""
    parts: tuple[str, ...] | None = None
    """The discovered concepts of a `PartModel`, if it is one."""

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def concepts(self) -> int:
        return len(self.concept_names)
