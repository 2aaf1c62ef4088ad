"""Hands a model over: as one folder with a card, here or on the Hugging Face Hub."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

from data_shards import DataError
from data_shards.progress import waiting
from data_shards.sources.hub import HubName, explaining_failure
from trainer.errors import InputError
from trainer.explain.card import CARD, card_text, public_name
from trainer.plumbing import files
from trainer.prediction.model import StoredModel
from trainer.storage.audit import AUDIT
from trainer.storage.evidence import name_of_set
from trainer.storage.model import DESCRIPTION, WEIGHTS, Description, read_description, save_description
from trainer.storage.names import NAMES, SUGGESTIONS

_PATHS = ("source", "target", "labelled", "validation", "test", "concepts", "concept_words")
_OPTIONAL = (NAMES, SUGGESTIONS, AUDIT)


def save(model: StoredModel, out: Path, place: str | None = None) -> None:
    """`place` is where the card says that the model will be."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and may hold somebody's work. Name a new or empty folder.")
    stored = read_description(model.folder) if (model.folder / DESCRIPTION).is_file() else None
    if stored is None or (stored.step, stored.weights_sha256) != (
        model.description.step,
        model.description.weights_sha256,
    ):
        raise InputError(
            f"This is not the finished model of {model.run_dir}, but a checkpoint or an earlier one. "
            "Finish the run, and open its folder again."
        )
    stored.verdict = stored.verdict or model.verdict  # before version 4 only the run knew it
    out, names = out.resolve(), {WEIGHTS, *stored.extras, *_OPTIONAL}
    with files.explaining_failure(out), files.atomic(out) as partial:
        partial.mkdir()
        for file in (file for file in model.folder.iterdir() if file.name in names):
            shutil.copyfile(file, partial / file.name)
        save_description(partial, _without_paths(stored))
        copy = StoredModel.open(partial, "cpu", stored.method)  # which also proves that it is whole
        place = place or out.name
        (partial / CARD).write_text(card_text(copy, place.rpartition("/")[2], place), encoding="utf-8")


def _without_paths(description: Description) -> Description:
    """Where the data and the backbone lay is the trainer's own affair."""
    spec, data = description.spec, {key: value for key, value in description.data.items() if key != "root"}
    data |= {key: name_of_set(data[key]) for key in _PATHS if data.get(key)}
    network = spec.network.model_copy(update={"weights": spec.network.weights and public_name(spec.network.weights)})
    backbone = public_name(spec.backbone) if spec.architecture else spec.backbone  # timm builds by the name
    spec = dataclasses.replace(spec, backbone=backbone, network=network)
    text_model = description.text_model and public_name(description.text_model)
    return description.model_copy(update={"data": data, "spec": spec, "text_model": text_model})


def push(model: StoredModel, name: str, public: bool = False) -> str:
    """Returns the page's address. All files change in one commit, so that nobody fetches half a model."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    try:
        hub = HubName.of(f"hf:{name.removeprefix('hf:')}")
        if hub.revision or hub.part:
            raise InputError(f"{name}: give only OWNER/NAME. The model goes to the main branch.")
        with tempfile.TemporaryDirectory() as folder, waiting(f"Uploading to {hub.repo}"):
            save(model, Path(folder, "model"), f"hf:{hub.repo}")
            api, own = HfApi(), {file.name: file for file in Path(folder, "model").iterdir()}
            with explaining_failure(f"{hub.repo} could not be opened on the Hub"):
                address = api.create_repo(hub.repo, private=not public, exist_ok=True)
                found = api.model_info(hub.repo)
            there = {file.rfilename for file in found.siblings or ()}
            if not (found.private or public):
                raise InputError(f"{hub.repo} exists and is public. Add --public to publish the model there.")
            if WEIGHTS in there and DESCRIPTION not in there:
                raise InputError(f"{hub.repo} holds a model of another kind. Choose another name.")
            changes = [CommitOperationAdd(name, file) for name, file in sorted(own.items())]
            stale = [CommitOperationDelete(name) for name in _OPTIONAL if name in there and name not in own]
            with explaining_failure(f"The model could not be uploaded to {hub.repo}"):
                api.create_commit(hub.repo, [*changes, *stale], commit_message="Upload a conceptshift model")
    except DataError as error:
        raise InputError(str(error)) from error
    return f"{address} ({'private' if found.private else 'public'})"
