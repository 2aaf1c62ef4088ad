"""The settings of a whole run."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from pydantic.alias_generators import to_snake

from trainer.config.data import Data
from trainer.config.network import Network
from trainer.config.section import Section
from trainer.config.views import Views

TEXT_MODEL = "google/siglip-base-patch16-224"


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
    """small, compact, lenet, a timm or transformers name; auto: small up to 32 pixels, then resnet18.tv_in1k."""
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
    compile: bool | Literal["auto"] = "auto"
    """Train the backbones through torch.compile; auto does on a GPU, if the run repays the minute that this takes."""
    graph: bool | Literal["auto"] = "auto"
    """Capture the whole step in a CUDA graph, which a GPU replays without Python; auto does from 200 steps on."""
    threads: PositiveInt | None = None
    """CPU threads per rank; the default is OMP_NUM_THREADS if you set it, or else the rank's share of the cores."""
    profile: bool = False
    """Write a trace of five steps into the run's profile/ folder."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    log_every: PositiveInt = 50
    """Steps between writes to TensorBoard and the trackers."""
    trackers: list[Literal["mlflow", "wandb"]] = Field(default_factory=list)
    """Also log to mlflow, wandb or both. Their own variables, such as MLFLOW_TRACKING_URI, say where."""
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

    @field_validator("trackers", mode="before")
    @classmethod
    def _between_commas(cls, value: Any) -> Any:
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value or []
        return list(dict.fromkeys(map(str, names))) if isinstance(names, list) else names

    def as_written(self) -> dict[str, Any]:
        """The settings as a recipe spells them, with the method's own under the method's name."""
        values = self.model_dump(mode="json")
        values[section_name(self.method)] = values.pop("options")
        return values


def section_name(method: str) -> str:
    """What a method's settings stand under: its name, or for `package.module:MyClass`, my_class."""
    return to_snake(method.rpartition(":")[2].rpartition(".")[2]) if ":" in method else method
