"""`adapt` on Waterbirds, and the parts of its head. `benchmarks.suite` has the other tasks. Run it again to resume.

python -m benchmarks.adapt STUDY --data-root DATA [--seeds 3] [--set KEY=VALUE ...]

A third of each target, by its images' hashes, is for development. `--development` scores that third alone.
"""

import argparse
import contextlib
import io
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

import trainer
from benchmarks.timing import write_csv
from data_shards import ImageSet
from trainer.config import Config
from trainer.data.splits import open_splits
from trainer.engine.starting_point import absent_source, with_inherited_settings
from trainer.features.table import FeaturePass, FeatureTable
from trainer.pipeline import train
from trainer.plumbing.files import json_digest
from trainer.recipes.loading import load_config

PROBE_C = 30
Settings = dict[str, Any]


def pair(source: str, target: str, **more: Any) -> Settings:
    data = {"source": source, "target": target, "test": target, "validation_shots": 0, **more}
    return {"config": "adapt"} | {f"data.{key}": value for key, value in data.items()}


PAIRS = {
    "amazon to webcam": pair("office31/amazon", "office31/webcam"),
    "webcam to amazon": pair("office31/webcam", "office31/amazon"),
    "photo to sketch": pair("pacs/photo", "pacs/sketch"),
    "photo to cartoon": pair("pacs/photo", "pacs/cartoon"),
}
NO_NAMES = {"adapt.class_names": "never"}
ABLATIONS: dict[str, Settings] = {
    "all parts": {},
    "with NT-Xent": {"adapt.lambda_contrast": 0.1},
    "free concepts": {"adapt.grouped": False},
    "no leak loss": {"adapt.lambda_leak": 0},
    "no leak or swap loss": {"adapt.lambda_leak": 0, "adapt.lambda_swap": 0},
}
STUDIES: dict[str, dict[str, Settings]] = {
    "waterbirds": {name: {"config": f"adapt/{name}"} for name in ("waterbirds_200", "waterbirds_2")},
    "ablation": {
        f"{task}, {name}": PAIRS[task] | more | NO_NAMES | {"data.development": 400}  # scored on unseen images
        for name, more in ABLATIONS.items()
        for task in ("webcam to amazon", "photo to cartoon")
    },
}


def with_draws(settings: Settings, root: Path, seed: int) -> Settings:
    return settings | {"seed": seed, "data.split_seed": seed, "data.root": root}


def trained(settings: Settings, runs: Path) -> Config:
    """The settings of a finished run, which studies share. It is evaluated only at its end."""
    config = load_config([f"--{key}={value}" for key, value in (settings | {"eval_every": 10**6}).items()])
    config.run_dir = str(folder := runs / json_digest(config.as_written())[:16])
    # A finished run is reused only if its data is still the same. `train` refuses it otherwise.
    metrics = json.loads(file.read_text()) if (file := folder / "metrics.json").exists() else None
    if metrics is None or metrics["data"]["fingerprints"] != _fingerprints(config):
        with torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()):
            train(config)
    return config


def _fingerprints(config: Config) -> dict[str, str]:
    model = absent_source(with_inherited_settings(config))
    return open_splits(config.data, needs_concept_labels=False, model=model).protocol["fingerprints"]


@torch.no_grad()
def measure(settings: Settings, runs: Path, development: bool) -> dict[str, Any]:
    config = trained(settings, runs)
    folder = Path(config.run_dir)
    predictor, splits = trainer.load(folder), open_splits(config.data, needs_concept_labels=False)
    model, test = predictor.model, splits.test
    assert test is not None
    table = FeatureTable(model.first_backbone(), predictor.view, splits.sets().values(), FeaturePass(predictor.device))

    def unit(images: ImageSet) -> np.ndarray:
        return F.normalize(table.of(images)[:, : model.first_backbone().part_widths[0]], dim=1).cpu().numpy()

    labelled = [images for images in (splits.source, splits.labelled) if images is not None]
    probe = LogisticRegression(C=PROBE_C, max_iter=500)
    probe.fit(np.concatenate([*map(unit, labelled)]), np.concatenate([images.labels for images in labelled]))
    code = model.encode(table.of(test))
    own = model.decide(code)
    answers, donors = own.logits.argmax(1), torch.randperm(len(test), generator=torch.Generator().manual_seed(0))
    swapped = model.decide(code, own.concepts[donors], torch.ones_like(own.concepts, dtype=torch.bool))
    right, rival = answers.cpu().numpy() == test.labels, probe.predict(unit(test)) == test.labels
    tuned_on = test.content_ids % 3 == 0
    scored = tuned_on if development else np.ones(len(test), bool)
    metrics = json.loads((folder / "metrics.json").read_text())
    row = {"accuracy": 100 * right[scored].mean(), "probe": 100 * rival[scored].mean()}
    row["follows_concepts"] = 100 * float((swapped.logits.argmax(1) == answers[donors]).float().mean())
    row["concepts"] = len(model.concept_names)
    if not development:
        row["outside_development"] = 100 * right[~tuned_on].mean()
        if "concept_accuracy" in (scores := metrics.get("target", {})):
            row["concept_accuracy"] = 100 * scores["concept_accuracy"]
    return {key: float(value) for key, value in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="the tasks whose names hold one of these")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--development", action="store_true", help="for tuning; nothing is written")
    parser.add_argument("--runs", type=Path, default=Path("runs/adapt-studies"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    changes, rows = dict(word.split("=", 1) for word in arguments.set), []
    for task, settings in STUDIES[arguments.study].items():
        if not any(part in task for part in arguments.only):
            continue
        drawn = (with_draws(settings | changes, arguments.data_root, seed) for seed in range(arguments.seeds))
        seeds = [measure(own, arguments.runs, arguments.development) for own in drawn]
        rows += [{"task": task, "seed": seed, **row} for seed, row in enumerate(seeds)]
        means = (f"{key} {statistics.mean(row[key] for row in seeds):.1f}" for key in seeds[0])
        print(f"{task}: {', '.join(means)}", flush=True)
        if not arguments.development:
            write_csv(arguments.out / f"adapt_{arguments.study}.csv", rows)


if __name__ == "__main__":
    main()
