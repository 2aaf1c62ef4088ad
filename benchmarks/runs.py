"""Single runs for the benchmarks that look inside a trained model. The study runner trains, shares and resumes them."""

from pathlib import Path
from typing import Any

from benchmarks import FOLDER
from trainer.config import Config
from trainer.studies.freshness import on_todays_data
from trainer.studies.plan import Entry, Study, plan
from trainer.studies.running import is_finished, train_all

Settings = dict[str, Any]
NO_NAMES = {"adapt.class_names": "never"}
PROBE_C = 30


def pair(source: str, target: str) -> Settings:
    data = {"source": source, "target": target, "test": target, "validation_shots": 0}
    return {"config": "adapt"} | {f"data.{key}": value for key, value in data.items()}


PAIRS = {
    "amazon to webcam": pair("office31/amazon", "office31/webcam"),
    "webcam to amazon": pair("office31/webcam", "office31/amazon"),
    "photo to sketch": pair("pacs/photo", "pacs/sketch"),
    "photo to cartoon": pair("pacs/photo", "pacs/cartoon"),
}


def trained(settings: Settings, seed: int, root: Path, runs: Path) -> Config:
    """The settings of a finished run, which is evaluated only at its end. The seed also draws its splits."""
    given = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    study = Study(rows=[Entry(name="run", settings=given | {"eval_every": 10**6})], seeds=[seed])
    (job,) = on_todays_data(list(plan(study, FOLDER, runs, root)))
    train_all([job], launcher=(), at_once=1, threads=None)
    if not is_finished(job):
        raise SystemExit(f"A run did not finish; see {job.folder.with_suffix('.log')}.")
    return job.config
