"""How good the concepts are that phrases teach, and what they cost. Run it again to resume.

python -m benchmarks.explanations.words --data-root DATA [--seeds 3] [--development]

Each task trains `adapt` three ways, without class names: with the phrases, with a table of the same concepts, and with
neither. The phrases in phrases/*_development.txt are for tuning, and the others for the figures. The office tables are
model-labelled by class, and were written before any score was seen. The birds' truth is CUB's class attributes.
"""

import argparse
import csv
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import trainer
from benchmarks import RESULTS
from benchmarks.runs import NO_NAMES, pair, trained
from benchmarks.timing import write_csv
from data_shards import ImageSet, open_images
from trainer.prediction.model import StoredModel
from trainer.words.reader import Reader

WORDS = Path(__file__).with_name("phrases")
TASKS = {
    "amazon to webcam": ("office31", "office31/amazon", "office31/webcam"),
    "webcam to amazon": ("office31", "office31/webcam", "office31/amazon"),
    "Waterbirds-200": ("birds", "waterbirds:source200", "waterbirds:target200"),
}


def with_truth(spec: str, words: Path, root: Path) -> ImageSet:
    """The images, with a column of true labels for each phrase."""
    if words.with_suffix(".csv").exists():
        return open_images(spec, root=root, concepts=words.with_suffix(".csv"))
    attributes, phrases = dict(csv.reader((WORDS / "bird_attributes.csv").open())), words.read_text().splitlines()
    images = open_images(spec, root=root)
    images = images.aligned_to(images.class_names, [attributes[phrase] for phrase in phrases])
    return replace(images, concept_names=tuple(phrases), concept_groups=tuple(phrases))


def as_list(images: ImageSet, file: Path, root: Path) -> Path:
    """Waterbirds as a table of paths and classes, without the concepts that it brings."""
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = sorted(
        (root.resolve() / "waterbirds" / images.name(i), images.class_names[images.labels[i]])
        for i in range(len(images))
    )
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("path", "label"), *rows])
    return file


def class_table(images: ImageSet, file: Path) -> Path:
    labels, rows = np.unique(images.labels, return_index=True)
    cells = [
        [images.class_names[label], *(v if v >= 0 else "" for v in images.concepts[row])]
        for label, row in zip(labels, rows, strict=True)
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("class", *images.concept_names), *cells])
    return file


def areas(values: np.ndarray, truth: np.ndarray) -> list[float]:
    pairs = zip(values.T, truth.T, strict=False)
    return [roc_auc_score(known[known >= 0], own[known >= 0]) for own, known in pairs]


@torch.no_grad()
def effect_of_flips(model: StoredModel, images: ImageSet) -> float:
    """The share of its answer's probability that an image loses when a labelled concept it shows is switched off."""
    code = torch.cat([model.model.encode(batch.views["eval"]) for batch in model.pass_over(images)])
    own, losses = model.model.decide(code), []
    sure, answers = own.logits.softmax(1).max(1)
    for k in range(model.model.labelled_concepts):
        rows, mask = own.concepts[:, k] >= 0.5, torch.arange(own.concepts.shape[1]) == k
        zeros = torch.zeros_like(own.concepts[rows])
        if rows.any():
            after = model.model.decide(code[rows], zeros, mask.expand(zeros.shape)).logits.softmax(1)
            losses.append(1 - after.gather(1, answers[rows, None])[:, 0] / sure[rows])
    return float(torch.cat(losses).mean())


def measure(task: str, seed: int, arguments: argparse.Namespace) -> tuple[dict[str, Any], dict[str, float]]:
    """The task's figures, and each phrase's AUC."""
    (name, source, target), root, runs = TASKS[task], arguments.data_root, arguments.runs
    words = WORDS / f"{name}{'_development' * arguments.development}.txt"
    labelled, test = with_truth(source, words, root), with_truth(target, words, root)
    if name == "birds":
        source = str(as_list(labelled, runs / "waterbirds_source.csv", root))
    ways = {
        "words": {"data.concept_words": words},
        "table": {"data.concepts": class_table(labelled, runs / f"{words.stem}.csv")},
        "neither": {},
    }
    row: dict[str, Any] = {"task": task, "seed": seed}
    for way, more in ways.items():
        config = trained(pair(source, target) | NO_NAMES | more, seed, root, runs)
        model = trainer.load(config.run_dir, "cpu")
        row[f"accuracy_{way}"] = 100 * model.metrics["target"]["accuracy"]
        if more:
            found = areas(model.outputs(test).concepts, test.concepts)
            row |= {f"auc_{way}": statistics.mean(found), f"flip_{way}": effect_of_flips(model, test)}
        if way == "words":
            by_phrase = dict(zip(test.concept_names, found, strict=True))
    reader = Reader(config.text_model)
    bare = reader.images(test) @ reader.texts(test.concept_names, ["{}"])[:, 0].T
    return row | {"auc_bare_phrases": statistics.mean(areas(bare.numpy(), test.concepts))}, by_phrase


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of task names; nothing is written")
    parser.add_argument("--development", action="store_true", help="for tuning; nothing is written")
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, rows, phrases = parser.parse_args(), [], []
    for task in (task for task in TASKS if any(part in task for part in arguments.only)):
        for seed in range(arguments.seeds):
            row, by_phrase = measure(task, seed, arguments)
            print(row, flush=True)
            rows.append(row)
            phrases += [{"task": task, "seed": seed, "phrase": key, "auc": auc} for key, auc in by_phrase.items()]
    if not arguments.development and arguments.only == [""]:
        write_csv(arguments.out / "words.csv", rows)
        write_csv(arguments.out / "words_by_phrase.csv", phrases)


if __name__ == "__main__":
    main()
