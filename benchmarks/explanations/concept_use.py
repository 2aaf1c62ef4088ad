"""Do the concepts carry the decision? Measures the finished runs of a study on their test images.

python -m benchmarks.explanations.concept_use benchmarks/studies/NAME.yaml --data-root DATA
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import trainer
from benchmarks import RESULTS
from benchmarks.timing import write_csv
from data_shards import eval_batches
from trainer.data.splits import open_splits
from trainer.models.classifier import Classifier
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.recipes.loading import load_config
from trainer.studies.plan import plan, read_study
from trainer.studies.running import is_finished

FLIPPED = 3


def changed_by_flipping(model: Classifier, codes: Tensor, priorities: Tensor) -> float:
    """The share of answers that change when each image's concepts of the highest priority are turned over."""
    own = model.decide(codes)
    mask = priorities >= priorities.topk(FLIPPED).values[:, -1:]
    flipped = model.decide(codes, (own.concepts < 0.5).float(), mask)
    return float((flipped.logits.argmax(1) != own.logits.argmax(1)).float().mean())


@torch.no_grad()
def measure(run_dir: Path, data_root: Path) -> dict[str, float]:
    predictor = trainer.load(run_dir, "cpu")
    config = load_config(["--config", str(run_dir / "config.yaml"), "--data.root", str(data_root)])
    splits = open_splits(config.data, needs_concept_labels=False)
    model, test = predictor.model, splits.test
    assert test is not None, "the run has no test images"
    codes = torch.cat(
        [model.encode(batch.views["eval"]) for batch in eval_batches(test, predictor.view, 64, device="cpu")]
    )
    own = model.decide(codes)
    answers = own.logits.argmax(1)
    figures = {"accuracy": float(np.mean(answers.numpy() == test.labels))}
    if model.labelled_concepts:
        truth = torch.tensor(test.concepts).float()
        truth = torch.nn.functional.pad(truth, (0, own.concepts.shape[1] - truth.shape[1]), value=-1)
        corrected = model.decide(codes, truth.clamp(min=0), truth >= 0).logits.argmax(1)
        return figures | {"every_concept_corrected": float(np.mean(corrected.numpy() == test.labels))}
    labelled = [images for images in (splits.source, splits.labelled) if images is not None]
    seen = np.concatenate([predictor.outputs(images).concepts for images in labelled])
    labels = np.concatenate([images.labels for images in labelled])
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    contributions = torch.stack(
        [model.contributions(code[None], int(y))[0] for code, y in zip(codes, answers, strict=True)]
    )
    torch.manual_seed(0)
    at_random = [changed_by_flipping(model, codes, torch.rand_like(contributions)) for _ in range(10)]
    return figures | {
        "probe_on_training_labels": float(probe.fit(seen, labels).score(own.concepts.numpy(), test.labels)),
        "probe_cross_validated": float(cross_val_score(probe, own.concepts.numpy(), test.labels, cv=5).mean()),
        "changed_by_top_three": changed_by_flipping(model, codes, contributions),
        "changed_by_random_three": float(np.mean(at_random)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    arguments = parser.parse_args()
    rows = [
        {"row": job.row, "seed": job.seed, **measure(job.folder, arguments.data_root)}
        for job in plan(read_study(arguments.study), arguments.study, arguments.runs, arguments.data_root)
        if is_finished(job) and isinstance(trainer.load(job.folder, "cpu").model, ConceptEmbeddingModel)
    ]
    file = RESULTS / f"{arguments.study.stem}_concept_use.csv"
    write_csv(file, rows)
    print(file.read_text())


if __name__ == "__main__":
    main()
