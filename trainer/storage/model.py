"""The stored model: `model.safetensors` and its description `model.json`, in one folder."""

import contextlib
import dataclasses
import datetime
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, ValidationError, model_validator
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from data_shards import Conversion, DataError
from data_shards.storage import checksum
from trainer.config import Config, Data, Network, ViewSection
from trainer.data.splits import Splits
from trainer.errors import InputError
from trainer.methods import is_users_method, method_class, not_imported, settings_class
from trainer.methods.base import Method
from trainer.models.classifier import Classifier
from trainer.models.spec import ModelSpec
from trainer.plumbing.files import explaining_failure, json_digest, write_json, written
from trainer.storage.audit import AUDIT, Audit, read_audit
from trainer.storage.image_hashes import read_hashes, write_hashes
from trainer.storage.names import NAMES, read_names, write_names
from trainer.storage.starting_files import starting_checksums
from trainer.trust.grading import Situation, measured
from trainer.trust.intervals import interval

FORMAT_VERSION = 4  # earlier ones lack fields whose defaults say what they mean, and version 1 the checksums
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"
_NEXT_WEIGHTS = ".next.safetensors"
_HASHED = ("source", "target", "inherited")
_MEND = "Copy the model folder again, or run its training command again to restore it from the last checkpoint."


class Verdict(BaseModel):
    """How well the model does on its target, by the best evidence that there is."""

    verdict: str
    summary: str = ""
    advice: str = ""
    basis: Literal["audit", "test", "estimate"] = "estimate"
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    n: int | None = None
    """These three are measured: the interval is at 95%, and `n` counts the labels."""
    estimated_accuracy: float | None = None
    accuracy_range: tuple[float, float] | None = None
    """These two are set only where nothing was measured. The range is at 90%."""

    @classmethod
    def of(cls, adaptation: Mapping[str, Any]) -> Self | None:
        """From what metrics.json calls `adaptation`."""
        return cls.model_validate(adaptation) if adaptation.get("verdict") else None

    @classmethod
    def of_test(cls, scores: Mapping[str, Any] | None, protocol: Mapping[str, Any], had: Situation) -> Self | None:
        """None without test images, or if they all trained the model."""
        if not scores or protocol.get("training_accuracy"):
            return None
        accuracy, n, overlap = scores["accuracy"], scores["n"], protocol.get("test_overlap")
        caveat = f"The labels of {overlap:,} of them also trained or chose it." if overlap else ""
        return cls.of(measured("test", accuracy, interval(round(accuracy * n), n), n, had, caveat))


class Description(BaseModel):
    format: Literal["conceptshift-model"] = "conceptshift-model"
    version: int = FORMAT_VERSION
    method: str
    settings: dict[str, Any]
    spec: ModelSpec
    view: ViewSection
    """How an image becomes the model's input, at `spec.image_size`."""
    step: int
    steps: int | None = None
    """The run's length. `step` is lower if a score chose the model, or the run is unfinished."""
    weights_sha256: str | None = None
    fingerprints: dict[str, str] = {}
    """Of the sets that trained or chose the model."""
    few_shot_images: list[Annotated[int, Field(ge=0, lt=2**64)]] = []
    """Content hashes of the target images whose labels trained or chose the model. Since version 4 they are stored in
    the run's folder, as are `source_images`, and a model that has left it has neither."""
    source_images: bytes = Field(b"", exclude=True, repr=False)
    """The source's, as uint64."""
    target_images: bytes | None = Field(None, exclude=True, repr=False)
    """Those that this run or its `init` adapted to, if that is known."""
    inherited_images: bytes = Field(b"", exclude=True, repr=False)
    """Those whose labels trained or chose its `init`."""
    few_shot_count: int = 0
    drop_few_shot_images: bool = True
    """Whether scores leave those out. Published lists score them."""
    stored_features: bool = False
    """Whether the backbone was frozen, and its features read from the store."""
    text_model: str | None = None
    """The run's. The model does not need it."""
    dropped_concepts: list[str] = []
    """Discovered concepts that the method builds and the stored model lacks."""
    temperature: PositiveFloat = 1.0
    """Opening the model divides its logits by this, to calibrate its confidence."""
    extras: dict[str, str] = {}
    """The checksums of further files in the folder, by name."""
    conversion: Conversion = Conversion()
    """How deep images and bands came to the model. Before version 4, each went by its own values."""
    exclusive_groups: tuple[str, ...] = ()
    """The concept groups of which an image has exactly one value."""
    verdict: Verdict | None = None
    audit: Audit | None = Field(default=None, exclude=True, repr=False)
    """From audit.json. Opening the model takes its temperature and verdict in place of the run's."""
    date: str | None = None
    conceptshift_version: str | None = None
    data: dict[str, Any] = {}
    """The run's settings, so that a copy of the model finds the images for its report."""
    starting_checksums: dict[str, str] = {}
    """Of the local weights that the run started from, by setting."""
    given_names: dict[str, str] = {}
    """The user's names for discovered concepts, by the model's own names. Those in names.json take precedence."""

    def labelled_images(self) -> np.ndarray:
        """The hashes of all images whose labels are known to have trained or chosen the model."""
        others = np.frombuffer(self.source_images + self.inherited_images, np.uint64)
        return np.concatenate([np.array(self.few_shot_images, np.uint64), others])

    @property
    def situation(self) -> Situation:
        return Situation(self.stored_features, bool(self.few_shot_count or self.few_shot_images))

    @property
    def word_concepts(self) -> tuple[str, ...]:
        return self.spec.word_concepts

    @property
    def categories(self) -> dict[str, list[int]]:
        """For each categorical column, the places of its values among the concepts."""
        groups = self.spec.concept_groups
        return {column: [k for k, own in enumerate(groups) if own == column] for column in self.exclusive_groups}

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        spec = self.spec
        Data(image_size=spec.image_size)
        if not 0 < spec.classes == len(set(spec.class_names)):
            raise ValueError("every class needs a name of its own")
        if not spec.concepts == len(set(spec.concept_names)) == len(spec.concept_groups):
            raise ValueError("every concept needs a name of its own, and a group")
        if not all(self.categories.values()):
            raise ValueError("every categorical column needs values")
        return self


def describe_model(config: Config, method: Method, splits: Splits, step: int, steps: int) -> Description:
    groups, source_images = splits.source.exclusive_groups, splits.source_ids.tobytes()
    target_images, inherited = splits.target.content_ids.tobytes() if splits.target else b"", b""
    if earlier := _starting_model(config):
        target_images += earlier.target_images or b""
        inherited = np.setdiff1d(earlier.labelled_images(), splits.source_ids).tobytes()
        if not config.data.source:  # the run knows its source only through `init`
            groups, source_images = earlier.exclusive_groups, earlier.source_images
    return Description(
        method=config.method,
        settings=config.options,
        spec=dataclasses.replace(method.spec, architecture=method.model.first_backbone().architecture()),
        view=config.views.eval,
        step=step,
        steps=steps,
        fingerprints=splits.training_fingerprints(),
        few_shot_images=splits.few_shot_ids().tolist(),
        few_shot_count=len(splits.few_shot_ids()),
        source_images=source_images,
        target_images=target_images,
        inherited_images=inherited,
        date=datetime.date.today().isoformat(),
        conceptshift_version=_own_version(),
        exclusive_groups=groups,
        conversion=splits.conversion,
        data=config.data.model_dump(mode="json"),
        starting_checksums=starting_checksums(config),
        drop_few_shot_images=splits.drop_overlap,
        stored_features=method.uses_stored_features,
        text_model=config.text_model,
        dropped_concepts=list(method.model.dropped_concepts),
    )


def _starting_model(config: Config) -> Description | None:
    try:
        folder = find_model(Path(config.init).expanduser()) if config.init else None
        return with_run_records(read_description(folder), folder) if folder else None
    except InputError:
        if config.data.source:  # such a run resumes without its `init`
            return None
        raise


def _own_version() -> str:
    try:
        return importlib.metadata.version("conceptshift")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def save_model(folder: Path, description: Description, weights: Mapping[str, Tensor]) -> None:
    """The two files change as one: the new weights wait under another name until the description names them."""
    with contextlib.suppress(OSError, InputError):
        earlier = read_description(folder)
        _weights_file(folder, earlier).replace(folder / WEIGHTS)  # the last step of a save that was killed
        if earlier.given_names:
            write_names(folder, earlier.given_names | read_names(folder))
    sets = {name: getattr(description, f"{name}_images") for name in _HASHED}
    hashes = {name: np.frombuffer(own, np.uint64) for name, own in sets.items() if own is not None}
    hashes["few_shot"] = np.array(description.few_shot_images, np.uint64)
    write_hashes(folder.parent, description.fingerprints, hashes)
    content = save(dict(weights))
    description.weights_sha256 = hashlib.sha256(content).hexdigest()
    with explaining_failure(folder / WEIGHTS):
        with written(folder / _NEXT_WEIGHTS, called=folder / WEIGHTS) as stream:
            stream.write(content)
        save_description(folder, description)
        (folder / _NEXT_WEIGHTS).replace(folder / WEIGHTS)


def save_description(folder: Path, description: Description) -> None:
    values = description.model_dump(mode="json", exclude={"few_shot_images"})
    write_json(folder / DESCRIPTION, values | {"own_sha256": _own_digest(values)})


def find_model(path: Path) -> Path:
    """The model folder that `path` is, holds or lies in."""
    for folder in (path / "model", path, *([path.parent] if path.name in (WEIGHTS, DESCRIPTION) else [])):
        if (folder / DESCRIPTION).is_file():
            return folder
    if (path / "checkpoints").is_dir():
        raise InputError(f"{path} holds an unfinished run and no model yet. Run its training command again to finish.")
    problem = f"holds no model/{DESCRIPTION}" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}. Give the folder of a finished run.")


def load_model(folder: Path, method: str | None = None) -> tuple[Classifier, Description]:
    description = with_run_records(read_description(folder), folder)
    weights = read_weights(folder, description)
    if (folder / AUDIT).exists():
        description = with_audit(description, read_audit(folder, weights_checksum(folder, description)))
    model = rebuild_model(description, weights, folder / DESCRIPTION, method)
    return model, with_names(description, model, folder)


def weights_checksum(folder: Path, description: Description) -> str:
    return description.weights_sha256 or checksum(folder / WEIGHTS)  # version 1 did not record it


def with_audit(description: Description, audit: Audit | None) -> Description:
    if audit is None:
        return description
    verdict = Verdict.of(measured("audit", audit.accuracy, audit.interval, audit.n, description.situation))
    return description.model_copy(update={"audit": audit, "verdict": verdict, "temperature": audit.temperature})


def rebuild_model(
    description: Description, weights: Mapping[str, Tensor], origin: Path, method: str | None = None
) -> Classifier:
    """`origin` is where the description came from. `method` is the one that the user named, if any."""
    if method is None and is_users_method(description.method):
        raise not_imported(origin, description.method)
    method = method or description.method
    try:
        builder, section = method_class(method), settings_class(method)
    except InputError as error:
        raise InputError(f"{origin} cannot be opened. {error}") from error
    stored = description.spec
    # The stored weights replace any published ones, so nothing is downloaded.
    kept = stored.network.model_dump(include={"instance_norm", "whitening", "inner_features", "regions"})
    network = Network(pretrained=False, pooling=stored.network.stored_pooling, **kept)
    try:
        given = dict(description.settings)
        if description.version < 3 and "discovered" in given and "mixer.bias" in weights:  # `adapt` counted otherwise
            given["discovered"] = len(weights["mixer.bias"]) - stored.concepts
        settings = section.model_validate(given)
        model = builder.build_model(dataclasses.replace(stored, network=network, frozen=True), settings)
        model.drop_concepts(description.dropped_concepts)
        model.load_state_dict(weights)
        model.divide_logits(description.temperature)
    except Exception as error:  # the backbones' libraries raise errors of many types on a bad value
        mend = f"Check that {method} is the code that trained it." if is_users_method(method) else _MEND
        raise InputError(
            f"{origin} describes a model that cannot be built here, or that its weights do not fit "
            f"({_cause(error)}). {mend if method == description.method else f'It is a {description.method} model.'}"
        ) from error
    return model.eval().requires_grad_(False)


def with_run_records(description: Description, folder: Path) -> Description:
    """With what only the run around the model's `folder` holds, if it is still there."""
    found: dict[str, Any] = {}
    if hashes := read_hashes(folder.absolute().parent, description.fingerprints):
        found = {
            "few_shot_images": hashes["few_shot"].tolist(),
        }
        found |= {f"{name}_images": hashes[name].tobytes() for name in _HASHED if name in hashes}
    if description.version < 4 and folder.name == "model":
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # it predicts without
            metrics = json.loads((folder.parent / "metrics.json").read_bytes())
            if metrics["selected_step"] == description.step:
                found["verdict"] = Verdict.of(metrics["adaptation"])
    return description.model_copy(update=found)


def with_names(description: Description, model: Classifier, folder: Path) -> Description:
    """The description, with all the names that the user has given."""
    given = description.given_names | read_names(folder)
    names = [given.get(name, name) for name in model.concept_names]
    if len(set(names)) < len(names):
        file = folder / (NAMES if (folder / NAMES).exists() else DESCRIPTION)
        raise InputError(f"{file} gives two concepts the same name. Change one of them there.")
    return description.model_copy(update={"given_names": given})


def read_weights(folder: Path, description: Description) -> dict[str, Tensor]:
    try:
        file = _weights_file(folder, description)
        digest = checksum(file)
        if description.weights_sha256 not in (None, digest):
            raise ValueError("it does not match its checksum")
        weights = load_file(file)
        if not all(tensor.isfinite().all() for tensor in weights.values()):  # version 1 has no other check
            raise ValueError("it holds numbers that are not finite")
    except PermissionError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Ask its owner to let you read it.") from error
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(
            f"{folder / WEIGHTS} is missing, damaged or another model's ({_cause(error)}). {_MEND}"
        ) from error
    return weights


def read_description(folder: Path) -> Description:
    file = folder / DESCRIPTION
    try:
        values = json.loads(file.read_bytes())
        if (version := values["version"]) <= FORMAT_VERSION:
            description = Description.model_validate(values)
            if version > 1 and values.get("own_sha256") not in (None, _own_digest(values)):
                raise ValueError("it does not match its checksum")
            return description
    except (ValueError, DataError, RecursionError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged or not a conceptshift model ({_cause(error)}). {_MEND}") from error
    raise InputError(f"{file} has format version {version}. Upgrade conceptshift to open it.")


def _weights_file(folder: Path, description: Description) -> Path:
    with contextlib.suppress(FileNotFoundError):
        if checksum(folder / _NEXT_WEIGHTS) == description.weights_sha256:
            return folder / _NEXT_WEIGHTS
    return folder / WEIGHTS


def _own_digest(values: Mapping[str, Any]) -> str:
    return json_digest({key: value for key, value in values.items() if key not in ("own_sha256", "given_names")})


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
    return " ".join(str(error).split())[:200]
