"""Writes what a finished run leaves: the model, metrics.json and the closing summary."""

import shlex
from pathlib import Path
from typing import Any

from trainer.collectives import rank
from trainer.engine.loop import Loop
from trainer.evaluation.criteria import CRITERIA, choose
from trainer.files import write_json
from trainer.methods import is_users_method
from trainer.prediction import StoredModel
from trainer.splits import Splits
from trainer.storage.extras import MEMORY, write_extra
from trainer.storage.model import describe_model, save_model


def write_results(loop: Loop, splits: Splits, facts: dict[str, Any]) -> dict[str, Any] | None:
    """All ranks call it; the first writes."""
    config, selection, method = loop.config, loop.selection, loop.stepper.method
    if not selection.history or selection.history[-1]["step"] != loop.step:
        selection.evaluate(loop.step)  # `steps` was lowered to a checkpoint that had not been evaluated
    weights = loop.stepper.weights(method.model) if config.select == "last" else selection.weights
    if rank() != 0:
        return None
    chosen = dict(selection.chosen)
    description = describe_model(config, method, splits, chosen.pop("step"), loop.step)
    if method.memory:
        write_extra(Path(config.run_dir, "model"), description, MEMORY, method.memory._asdict())
    save_model(Path(config.run_dir, "model"), description, weights)
    if splits.test is not None and selection.test_name not in chosen:  # the test set came after the chosen step
        stored = StoredModel.open(config.run_dir, str(loop.stepper.device), config.method)
        chosen[selection.test_name] = stored.evaluate(splits.test)

    metrics = {"method": config.method, "seed": config.seed, "steps": loop.step, **loop.notes["speed"], **facts}
    metrics |= {"selected_by": config.select, "selected_step": description.step, **chosen}
    if tested := [scores for scores in selection.history if selection.test_name in scores]:
        best = max(tested, key=lambda scores: scores[selection.test_name]["accuracy"])
        metrics["oracle"] = {"step": best["step"], "accuracy": best[selection.test_name]["accuracy"]}
        # What each way of choosing would have scored, for comparing them with the oracle.
        usable = ["last", *(name for name, (split, _) in CRITERIA.items() if all(split in s for s in tested))]
        metrics["accuracy_if_selected_by"] = {n: choose(tested, n)[selection.test_name]["accuracy"] for n in usable}
    metrics["working_directory"] = str(Path.cwd())
    metrics["evaluations"] = [_without_class_rows(scores) for scores in selection.history]
    write_json(Path(config.run_dir, "metrics.json"), metrics)
    print(_summary(metrics, selection.test_name, Path(config.run_dir)), flush=True)
    return metrics


def _without_class_rows(scores: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_class_rows(value) if isinstance(value, dict) else value
        for key, value in scores.items()
        if key != "class_accuracy"
    }


def _summary(metrics: dict[str, Any], test_name: str, run_dir: Path) -> str:
    speed = (
        f" at {metrics['images_per_second']:,.0f} images/s"
        if metrics.get("seconds_per_step") and "features" not in metrics
        else ""
    )
    rows = {"model": f"{run_dir / 'model'} (step {metrics['selected_step']}, chosen by: {metrics['selected_by']})"}
    if scores := metrics.get(test_name):
        rows[f"{test_name} accuracy"] = (
            f"{scores['accuracy']:.1%} of {scores['n']:,} images ({scores['mean_class_accuracy']:.1%} per class)"
        )
        for key, title in (("concept_accuracy", "concept accuracy"), ("concept_f1", "concept F1")):
            if key in scores:
                rows[title] = f"{scores[key]:.1%} (always answering absent: {scores[f'{key}_always_absent']:.1%})"
        if scores.get("fidelity_same_class") is not None and scores.get("fidelity_different_class") is not None:
            rows["fidelity"] = (
                f"{scores['fidelity_same_class']:.2f} within a class, {scores['fidelity_different_class']:.2f} between"
                f" classes (top {scores['fidelity_k']} concepts)"
            )
    else:
        rows["target accuracy"] = "not measured: data.test is not set"
    if warning := metrics.get("unlabelled_target", {}).get("warning"):
        rows["warning"] = warning
    rows["curves"] = f"tensorboard --logdir {shlex.quote(str(run_dir))}"
    method = ["--method", metrics["method"]] * is_users_method(metrics["method"])
    rows["next"] = shlex.join(["conceptshift", "report", str(run_dir), *method, "--out", "report.html"])
    return "\n".join([f"Finished {metrics['steps']} steps{speed}.", *(f"  {k:<22}{v}" for k, v in rows.items())])
