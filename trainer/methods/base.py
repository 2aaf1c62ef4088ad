"""What a method is: a module that turns a batch into named losses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from data_shards import Batch, ImageSet, View
from trainer.adaptation.class_names import Words
from trainer.adaptation.labelled import Features
from trainer.adaptation.labelling import Hints
from trainer.adaptation.source_memory import SourceMemory
from trainer.models.classifier import Classifier
from trainer.models.spec import ModelSpec

StreamName = Literal["source", "target", "labelled"]
Batches = Mapping[str, Batch]


@dataclass(frozen=True)
class Need:
    """What a method asks of one stream: `source` (labelled), `target` (never labelled) or `labelled` (few-shot)."""

    views: tuple[str, ...] = ("train",)
    """`train`, `strong`, or `strong2` for a second, independent strong view."""
    random_draws: int = 0
    """Uniform numbers per sample in `Batch.random`, the same at any world size."""
    optional: bool = False
    """The method also runs when the user has no such images."""
    true_colours: bool = False
    """Its views are taught concept labels, so they keep their hues if a concept is one of colour."""


@dataclass(frozen=True)
class Given:
    """What a method may draw on before training. Nothing costly is loaded until it is used, by all ranks alike."""

    images: Mapping[str, ImageSet]
    """Each stream's whole set."""
    view: View
    """That of evaluation."""
    seed: int
    balanced: bool
    """Whether the labelled streams' classes are drawn equally often."""
    initial_parts: Sequence[str]
    """The parts of `model` that have just been given the weights of the run that `init` names."""
    source_memory: Callable[[], SourceMemory | None]
    """What that run remembers of its source."""
    initial_model: Callable[[], Classifier | None]
    """That run's model, on the host, if this run is new and has the same method, classes, concepts and features."""
    words: Words
    """The text model."""
    phrases: Callable[[ImageSet], np.ndarray]
    """[N, K]: how well the concept phrases fit each of these images, from 0 to 1, and -1 for a table's concepts."""
    features: Callable[[], Features]
    """For `uses_stored_features`: computes those that are missing, and gives the features of any of the images."""
    peek: Features
    """Those of a few images, ahead of `features`, so that the text model can still share their decoding."""
    shrunk: Callable[[ImageSet, int], Features]
    """Computes the features of these images when they are first shrunk to so many pixels, and gives any of them."""
    teach: Callable[[Any, ImageSet], Features]
    """Trains a `SmallTeacher`, and gives its features of any of these images."""


class Sweep(Protocol):
    def __call__(
        self, stream: str, read: Callable[[Tensor], Tensor], rows: np.ndarray | None = None, view: str = "eval"
    ) -> Tensor:
        """A pass in evaluation mode over a stream's images, or these `rows` of them, in the `eval` or `train` view.

        `read` turns pixels [B, 3, S, S] into [B, D]. The ranks share the work, and each gets every row, in order.
        """


def _no_sweep(
    stream: str, read: Callable[[Tensor], Tensor], rows: np.ndarray | None = None, view: str = "eval"
) -> Tensor:
    raise RuntimeError("Step.sweep is offered in before_step only.")


@dataclass(frozen=True)
class Step:
    index: int
    total: int
    global_labels: Callable[[str], np.ndarray]
    """The labels of a stream's whole batch, over all ranks, without a wait for the device."""
    sweep: Sweep = _no_sweep
    scheduled: Mapping[str, Tensor] | None = None
    """The method's `schedule` on the device. Read it through `Method.scheduled`."""

    @property
    def progress(self) -> float:
        return self.index / self.total

    def epoch(self, epochs: int) -> int:
        """Which of this many equal parts of the run the step lies in."""
        return self.index * epochs // self.total

    def begins_epoch(self, epochs: int) -> bool:
        return self.epoch(epochs) != (self.index - 1) * epochs // self.total


class Losses(NamedTuple):
    terms: dict[str, Tensor]
    """Scalars, logged as they are. The engine minimises their weighted sum."""
    weights: Mapping[str, float | Tensor] = {}
    """1 where a term is not named."""
    statistics: Mapping[str, Tensor] = {}
    """Scalars that are only logged."""

    def total(self) -> Tensor:
        total: Tensor | None = None
        for name, term in self.terms.items():
            weight = self.weights.get(name, 1)
            if total is None:
                total = term * weight if name in self.weights else term
            elif isinstance(weight, Tensor):
                total = total.addcmul(term, weight)
            else:
                total = total.add(term, alpha=weight)
        assert total is not None, "a step needs a loss"
        return total


Gradients = dict[nn.Parameter, Tensor]


class Update(NamedTuple):
    """One of a step's optimiser updates. Parameters outside `trains` stay as they are, momentum included."""

    losses: Callable[[Batches, Step], Losses]
    trains: Iterable[nn.Parameter]
    apart: str | None = None
    """A term whose gradient is taken apart from that of the others."""
    weigh: Callable[[Gradients, Gradients], tuple[Tensor, Tensor]] | None = None
    """Given those two gradients over the global batch, that term's first, returns their weights."""


class Average(NamedTuple):
    """After each step, the parameters of `average` move towards those of `trained` by the share `rate`."""

    average: nn.Module
    trained: nn.Module
    rate: float


class Method(nn.Module):
    """Subclass this, with a `Settings` class inside or beside it, and train with `--method package.module:Class`.

    Every rank must make the same module calls in the same order, and every trained parameter must take part in
    every step. State that the next step depends on belongs in buffers, which checkpoints hold.
    """

    needs_concept_labels = False
    auto_backbones = ("small", "resnet18.tv_in1k")
    """What `backbone: auto` means up to 32 pixels, and above."""
    auto_image_size: int | None = None
    """What `data.image_size: auto` means, if not the images' own size."""
    no_zero: str | None = None
    """Why the method cannot run under ZeRO, as the end of a sentence that begins with "it"."""
    static_step = False
    """All that changes from step to step comes from the batches, buffers or `schedule`, so a graph can replay it."""
    uses_stored_features = False
    """The backbone is frozen, and every view holds its features [B, D] of the evaluation view in place of pixels."""
    needs_pixels: str | None = None
    """Why `network.stored_features` cannot make it so, as the end of a sentence that begins with "it"."""
    soft_concepts = False
    """A text model's labels reach `Batch.concepts` as probabilities, and not rounded to 0 and 1."""
    prunes_concepts = False
    """The stored model, a `ConceptEmbeddingModel`, loses its dead and duplicate discovered concepts."""
    source_memory: SourceMemory | None = None
    """It is stored with the model, for a later run without the source."""
    likes_inner_features = False
    """What `network.inner_features` is by default, for a new model."""
    compares_rows = False
    """A loss compares the images of a batch with each other, so micro-batches would change the objective."""
    second_derivatives = False
    """A loss holds a gradient, so the engine avoids the kernels that cannot be differentiated twice."""

    def __init__(self, spec: ModelSpec, settings: Any) -> None:
        super().__init__()
        self.spec, self.settings = spec, settings
        self.model = self.build_model(spec, settings)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Any) -> Classifier:
        """The classifier that is stored when training ends."""
        raise NotImplementedError

    def streams(self) -> dict[StreamName, Need]:
        raise NotImplementedError

    def forward(self, batches: Batches, step: Step) -> Losses:
        raise NotImplementedError

    def updates(self, step: Step) -> list[Update] | None:
        """For phases, turns or separate gradients. None, in every step or in none, is one update on `forward`."""
        return None

    def prepare(self, given: Given) -> dict[str, Any]:
        """Work before the first step, on all ranks and on the device. What it returns goes into metrics.json.

        A resumed method has its weights by now, apart from the buffers that it makes here.
        """
        return {}

    def schedule(self, step: Step) -> dict[str, float | np.ndarray]:
        """Numbers that the host works out for a step, such as a ramp. Arrays should take few different shapes."""
        return {}

    def scheduled(self, step: Step) -> Mapping[str, Any]:
        """`schedule`, as float32 tensors on the device when the engine takes the step."""
        return self.schedule(step) if step.scheduled is None else step.scheduled

    def before_step(self, step: Step) -> None:
        """Work without gradients that a whole step shares, such as refreshing prototypes."""

    def after_step(self, step: Step) -> None:
        """Work without gradients after the update, such as folding the step's sums into running means."""

    def own_scores(self, concepts: Tensor, labels: Tensor) -> dict[str, float]:
        """Further scores of a labelled set, from the model's `concepts` [N, K]. All ranks call it, in evaluation."""
        return {}

    def target_hints(self) -> dict[str, Hints]:
        """For the verdict: its teachers' views of `fair_sample(target, sample_size(classes))`, by their names."""
        return {}

    def held_back(self) -> str | None:
        """For the verdict: why the method has not adapted though it saw the target, as a clause."""
        return None

    def averages(self, step: Step) -> list[Average]:
        """The engine keeps them, since under ZeRO-3 no rank holds a whole parameter."""
        return []

    def learning_rate_scales(self) -> dict[nn.Module, float]:
        """Parameter groups: factors on the learning rate of whole sub-modules."""
        return {}

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        """How many images go through a backbone in a step, for the throughput figure."""
        if self.uses_stored_features:
            return 0
        return sum(size * len(need.views) for name, need in self.streams().items() if (size := batch_sizes.get(name)))
