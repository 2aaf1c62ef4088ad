"""Keeps a study from showing the result of a run whose data has changed since."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from data_shards import Conversion
from trainer.data.splits import open_splits
from trainer.errors import InputError
from trainer.plumbing.files import json_digest
from trainer.storage.checkpoint_files import newest_notes
from trainer.storage.model import find_model, read_description
from trainer.storage.run_folder import read_metrics
from trainer.studies.plan import Job
from trainer.studies.running import is_finished

_log = logging.getLogger(__name__)


def on_todays_data(jobs: Sequence[Job]) -> list[Job]:
    """A job whose folder holds a run on other data gets a folder that is named after the data too."""
    opened: dict[str, dict[str, str]] = {}
    fresh = []
    for job in jobs:
        if recorded := _recorded_fingerprints(job):
            key = json_digest([job.config.data.model_dump(mode="json"), job.config.init])
            now = opened[key] = opened.get(key) or _fingerprints(job)
            # An unfinished run has not been scored yet.
            if recorded != {name: value for name, value in now.items() if name != "test" or is_finished(job)}:
                folder = f"{job.folder}-{json_digest(now)[:8]}"
                _log.info(
                    "%s: the data has changed since %s was trained, so its run is %s.", job.title, job.folder, folder
                )
                config = job.config.model_copy(update={"run_dir": folder})
                job = dataclasses.replace(job, given=job.given | {"run_dir": folder}, config=config)
        fresh.append(job)
    return fresh


def _recorded_fingerprints(job: Job) -> dict[str, str]:
    if is_finished(job):
        return read_metrics(job.folder).get("data", {}).get("fingerprints", {})
    return newest_notes(job.folder).get("fingerprints", {})


def _fingerprints(job: Job) -> dict[str, str]:
    config = job.config
    try:
        earlier = read_description(find_model(Path(config.init).expanduser())) if config.init else None
        names = earlier.spec if earlier and not config.data.source else None
        return open_splits(config.data, False, names, earlier.conversion if earlier else Conversion()).protocol[
            "fingerprints"
        ]
    except InputError as error:
        raise InputError(f"{job.title}: its earlier run cannot be checked against the data. {error}") from error
