"""The local weights that a run starts from, by checksum, so that a change in place is noticed."""

from pathlib import Path

from data_shards.storage import checksum
from trainer.config import Config
from trainer.plumbing.files import json_digest

_OF_A_MODEL = ("model*.safetensors", "config.json", "*processor_config.json")


def starting_checksums(config: Config) -> dict[str, str]:
    """By setting, for those that name a local file or folder that is there."""
    files: dict[str, list[Path]] = {}
    for setting, name in (("backbone", config.backbone), ("text_model", config.text_model)):
        folder = Path(name).expanduser()
        files[setting] = sorted(file for pattern in _OF_A_MODEL for file in folder.glob(pattern))
    if config.network.weights:
        files["network.weights"] = [Path(config.network.weights).expanduser()]
    if config.init:
        run = Path(config.init).expanduser()
        files["init"] = [folder / "model.safetensors" for folder in (run / "model", run, *[run.parent] * run.is_file())]
    found = {setting: [checksum(file) for file in some if file.is_file()] for setting, some in files.items()}
    return {setting: json_digest(checksums) for setting, checksums in found.items() if checksums}
