"""Typed settings of a run. The text under each field is what `conceptshift train --help` shows."""

import contextlib
import dataclasses
import json
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, field_validator, model_validator
from pydantic import NonNegativeFloat as NonNegativeFloat
from pydantic import NonNegativeInt as NonNegativeInt
from pydantic import PositiveFloat as PositiveFloat
from pydantic import PositiveInt as PositiveInt
from pydantic.alias_generators import to_snake

from data_shards import View

TEXT_MODEL = "google/siglip-base-patch16-224"
Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A group of settings."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _other_whole_numbers(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Flags give text, and pydantic takes neither `1e4` and `0x10` for numbers nor `2` for Literal[2]."""
        try:
            return validate(value)
        except ValidationError as error:
            if isinstance(value, str) and error.errors()[0]["type"] == "literal_error":
                with contextlib.suppress(ValueError, RecursionError):
                    return validate(json.loads(value))
            if isinstance(value, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,16}|[0-9]+(\.[0-9]*)?[eE]\+?[0-9]", value):
                return validate(int(value, 16) if "x" in value else float(value))
            raise


class Data(Section):
    root: str = "data"
    """Where named data sets and relative paths are looked for first; public sets are downloaded into it."""
    source: str | list[str] | None = None
    """Labelled images: packed shards or anything `pack` reads. A list gives several source domains."""
    target: str | None = None
    """Images of the new domain. Their labels, if any, are used only for `data.shots`."""
    test: str | None = None
    """Labelled images of the new domain, to report scores. They never train, stop or select."""
    concepts: str | None = None
    """A table of concepts by class or by image."""
    concept_words: str | None = None
    """A text file with one concept phrase a line, such as "has wheels". `text_model` labels the images with them."""
    image_column: str | None = None
    """The column of image paths, in every table that has it. A list's fields go by number."""
    label_column: str | list[str] | None = None
    """The column of classes, several one-hot columns, or none."""
    concept_columns: str | list[str] | None = None
    """The only concept columns, or none. * stands for any text, and NAME::* gives a concept for each value."""
    ignore_columns: str | list[str] | None = None
    """Columns to leave out."""
    present_values: str | list[str] | None = None
    """Cells that mean that a concept is present, beside yes and true."""
    absent_values: str | list[str] | None = None
    """Cells that mean absent, such as -1."""
    unknown_values: str | list[str] | None = None
    """Cells that mean unknown, beside empty ones and NA."""
    extra_classes: list[str] = Field(default_factory=list)
    """Classes that other domains have and the source lacks, such as DomainNet's painting lacks t-shirt."""
    image_size: Annotated[int, Field(ge=8, le=2048)] | Literal["auto"] = "auto"
    """Side in pixels; auto is 32 for images of up to 64 pixels, and otherwise their size up to 224."""
    shots: NonNegativeInt = 0
    """Labelled target images per class, drawn from `data.target`; 0: none."""
    validation_shots: NonNegativeInt = 3
    """Further target images per class drawn for validation, when `data.shots` is set."""
    labelled: str | list[str] | None = None
    """Labelled target images, such as a published list or the files of `suggest`, used in place of a draw."""
    validation: str | None = None
    """A published list of target validation images, used in place of a draw."""
    drop_overlap: bool = False
    """Leave test images that published lists also label or validate on out of the score. Drawn ones always are."""
    development: NonNegativeInt = 0
    """Hold this many target images out of training and score them in place of `data.test`; for tuning."""
    source_validation: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Share of the source held out for validation."""
    balanced: bool = False
    """Draw every class equally often from the labelled images, for a source with rare classes."""
    source_skew: Annotated[float, Field(ge=1)] = 1.0
    """For experiments: thin the source so that the first class is this many times the last."""
    skew: Annotated[float, Field(ge=1)] = 1.0
    """For experiments: thin the target and test sets so that the first class is this many times the last."""
    absent_classes: list[str] = Field(default_factory=list)
    """For experiments: leave these classes out of every set but the source."""
    split_seed: NonNegativeInt = 0
    """Seed of the few-shot, validation and development draws."""
    skip_broken: bool = False
    """Go on without missing or unreadable images."""


class Network(Section):
    pretrained: bool = True
    """Start a timm or transformers backbone from its published weights."""
    batch_norm: Literal["per_rank", "synchronised", "frozen"] = "per_rank"
    """Whose statistics batch norm uses: the rank's batch, the global batch, or the stored ones."""
    frozen_layers: NonNegativeInt = 0
    """How many of the backbone's lowest layers (the stem, then its blocks) are not trained."""
    stored_features: bool = False
    """Freeze the whole backbone, and train on its stored features of the evaluation view. Nothing is augmented."""
    activation_checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass, to save memory."""
    instance_norm: bool = False
    """Standardise every image by its own mean and spread in each channel."""
    mean: float | None = None
    """Mean subtracted from pixels in 0..1; the default is the backbone's own."""
    std: PositiveFloat | None = None
    """Spread that pixels are divided by; the default is the backbone's own."""
    weights: str | None = None
    """A file of your own weights for a timm backbone, in place of the published ones."""
    pooling: Literal["auto", "published", "hidden_state"] = "auto"
    """A transformers backbone's features: as its makers pool them, or from its last hidden state. auto is published
    for a new model, and otherwise what the model was trained with."""
    whitening: bool | None = None
    """End the backbone in the fixed linear map that adapt fits. By default a run has it if `init`'s model does."""

    @property
    def stored_pooling(self) -> Literal["published", "hidden_state"]:
        """What these settings mean in a stored run. Those that do not say were trained on the last hidden state."""
        return "published" if self.pooling == "published" else "hidden_state"


class Optim(Section):
    name: Literal["adam", "adamw", "sgd"] = "adam"
    """The optimiser; sgd uses Nesterov momentum."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    backbone_lr_scale: NonNegativeFloat = 0.1
    """Factor on the rate of a pretrained backbone."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Factor on the rate from each backbone layer to the one below it."""
    weight_decay: NonNegativeFloat = 1e-5
    """Coupled L2 for adam and sgd, decoupled for adamw."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """Momentum of sgd, or Adam's first beta."""
    schedule: Literal["cosine", "inverse", "constant"] = "cosine"
    """How the rate falls; inverse is (1 + decay_rate * step) ** -0.75."""
    decay_rate: NonNegativeFloat = 1e-3
    """Rate of the inverse schedule."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly."""
    clip: NonNegativeFloat = 0.0
    """Largest global gradient norm; 0: no clipping."""


class _ViewSection(Section):
    def at(self, size: int) -> View:
        return View(size=size, **self.model_dump())

    @model_validator(mode="after")
    def _is_a_view(self) -> Self:
        self.at(32)
        return self


# The fields of data_shards.View, less its size, which `data.image_size` sets for all views at once.
_view_types = typing.get_type_hints(View)
_view_fields: dict[str, Any] = {
    field.name: (_view_types[field.name], field.default) for field in dataclasses.fields(View) if field.name != "size"
}
if typing.TYPE_CHECKING:
    ViewSection = _ViewSection
else:
    ViewSection = create_model("ViewSection", __base__=_ViewSection, **_view_fields)


class Views(Section):
    train: ViewSection = Field(default_factory=ViewSection)
    """The view that is classified in training."""
    target: ViewSection | None = None
    """Replaces `views.train` for target images."""
    strong: ViewSection = Field(default_factory=ViewSection)
    """The heavily augmented view of contrastive and consistency losses."""
    eval: ViewSection = Field(default_factory=ViewSection)
    """The view of evaluation and prediction."""


class Distributed(Section):
    timeout: PositiveInt = 300
    """Seconds a rank waits for the others in training before it ends the job."""
    startup_timeout: PositiveInt = 7200
    """Seconds a rank waits for the others to pack data, download and build, and for the first to write its files."""
    offload_optimizer: bool = False
    """Keep optimiser state in host memory (ZeRO only)."""


class Config(Section):
    method: str = "concept_uda"
    """What to train: a method that is listed below, or your own as package.module:Class."""
    backbone: str = "auto"
    """small, compact, lenet, a timm or a transformers name; auto is built in up to 32 pixels and resnet18 above."""
    text_model: str = TEXT_MODEL
    """The SigLIP or CLIP, by name or folder, that reads concept phrases and class names."""
    init: str | None = None
    """A finished run whose model is the starting point, as far as its parts fit."""
    steps: PositiveInt = 2000
    """Optimiser steps. Raising it continues a finished run."""
    batch_size: PositiveInt = 32
    """Images per domain in a step, over all ranks together."""
    accumulate: PositiveInt = 1
    """Micro-batches that a step's batch is cut into."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seed of the weights, the sample order and the views."""
    run_dir: str = "runs/default"
    """Where results go; the default is runs/<recipe> or runs/<method>. Running the same command again resumes."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is the launcher's choice if it made one, otherwise bf16 on a GPU (fp16 on old ones) and fp32 on a CPU."""
    loader: Literal["auto", "dali", "workers", "memory"] = "auto"
    """How images are decoded."""
    workers: NonNegativeInt | None = None
    """Decoding processes per rank; the default depends on the cores at hand."""
    compile: bool = False
    """Train the backbones through torch.compile. The first step then takes a minute or more."""
    graph: bool = False
    """Capture the whole step in a CUDA graph, which a GPU replays without waiting for Python."""
    threads: PositiveInt | None = None
    """CPU threads per rank; the default is OMP_NUM_THREADS if you set it, or else the rank's share of the cores."""
    profile: bool = False
    """Write a trace of five steps into the run's profile/ folder."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    log_every: PositiveInt = 50
    """Steps between writes to TensorBoard."""
    eval_every: PositiveInt = 500
    """Steps between evaluations."""
    eval_batch_size: PositiveInt = 128
    """Images per rank in an evaluation batch."""
    select: Literal["last", "validation", "source_validation", "information"] = "last"
    """Which evaluated step becomes the model: the last, or the best by a score that needs no test label."""
    patience: NonNegativeInt = 0
    """Stop after this many evaluations without a better `select` score; 0: never."""
    data: Data = Field(default_factory=Data)
    network: Network = Field(default_factory=Network)
    optim: Optim = Field(default_factory=Optim)
    views: Views = Field(default_factory=Views)
    distributed: Distributed = Field(default_factory=Distributed)
    options: dict[str, Any] = Field(default_factory=dict)

    def as_written(self) -> dict[str, Any]:
        """The settings as a recipe spells them, with the method's own under the method's name."""
        values = self.model_dump(mode="json")
        values[section_name(self.method)] = values.pop("options")
        return values


def section_name(method: str) -> str:
    """What a method's settings stand under: its name, or for `package.module:MyClass`, my_class."""
    return to_snake(method.rpartition(":")[2].rpartition(".")[2]) if ":" in method else method
