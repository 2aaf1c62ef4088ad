"""Writes what a finished run leaves: the model, metrics.json and the closing summary."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.collectives import rank
from trainer.data.splits import Splits
from trainer.engine.loop import Loop
from trainer.errors import InputError, TrainingError
from trainer.evaluation.criteria import CRITERIA, choose
from trainer.finishing.review import Findings, Review
from trainer.finishing.summary import summary
from trainer.plumbing.files import write_json
from trainer.prediction.model import StoredModel
from trainer.storage.audit import read_audit
from trainer.storage.evidence import in_metrics
from trainer.storage.extras import FAMILIAR, MEMORY, save_with_extras
from trainer.storage.model import Description, Verdict, describe_model, find_model, save_description, with_audit
from trainer.storage.names import read_names, read_suggestions, write_names


def write_results(loop: Loop, splits: Splits, facts: dict[str, Any]) -> dict[str, Any] | None:
    """All ranks call it; the first writes."""
    config, selection, method = loop.config, loop.selection, loop.stepper.method
    if not selection.history or selection.history[-1]["step"] != loop.step:
        selection.evaluate(loop.step)  # `steps` was lowered to a checkpoint that had not been evaluated
    weights = loop.stepper.weights(method.model) if config.select == "last" else selection.weights
    if rank() != 0:
        return None
    chosen, folder = dict(selection.chosen), Path(config.run_dir, "model")
    description = describe_model(config, method, splits, chosen.pop("step"), loop.step)
    findings = _store_model(loop, splits, description, weights, facts.get("adaptation", {}))
    if selection.test_name in chosen:
        chosen[selection.test_name] = chosen[selection.test_name] | findings.scores
    if "unlabelled_target" in chosen:
        chosen["unlabelled_target"] = chosen["unlabelled_target"] | {"never_predicted": findings.never_predicted}
    if splits.test is not None and selection.test_name not in chosen:  # the test set came after the chosen step
        stored = StoredModel.open(config.run_dir, str(loop.stepper.device), config.method)
        chosen[selection.test_name] = stored.evaluate(splits.test)

    metrics = {"method": config.method, "seed": config.seed, "steps": loop.step, **loop.notes["speed"], **facts}
    metrics |= {"selected_by": config.select, "selected_step": description.step, **chosen}
    if findings.adaptation:
        metrics["adaptation"] = metrics.get("adaptation", {}) | findings.adaptation
    if verdict := Verdict.of_test(chosen.get(selection.test_name), splits.protocol, findings.situation):
        description.verdict = verdict
        save_description(folder, description)
    metrics |= in_metrics(with_audit(description, read_audit(folder, description.weights_sha256)))
    if config.init and (not config.data.source or facts.get("concepts", {}).get("parts", {}).get("kept")):
        _inherit_names(Path(config.init).expanduser(), folder)
    if findings.shortcuts is not None:
        metrics["concepts"] = metrics.get("concepts", {}) | {"shortcuts": findings.shortcuts}
    if findings.dropped:
        metrics["merged_concepts"] = findings.dropped
    if tested := [scores for scores in selection.history if selection.test_name in scores]:
        best = max(tested, key=lambda scores: scores[selection.test_name]["accuracy"])
        metrics["oracle"] = {"step": best["step"], "accuracy": best[selection.test_name]["accuracy"]}
        # What each way of choosing would have scored, for comparing them with the oracle.
        usable = ["last", *(name for name, (split, _) in CRITERIA.items() if all(split in s for s in tested))]
        metrics["accuracy_if_selected_by"] = {n: choose(tested, n)[selection.test_name]["accuracy"] for n in usable}
    metrics["working_directory"] = str(Path.cwd())
    metrics["evaluations"] = [_without_class_rows(scores) for scores in selection.history]
    write_json(Path(config.run_dir, "metrics.json"), metrics)
    print(summary(metrics, selection.test_name, Path(config.run_dir)), flush=True)
    return metrics


def _store_model(
    loop: Loop, splits: Splits, description: Description, weights: dict[str, Tensor], adaptation: dict[str, Any]
) -> Findings:
    config, method, folder = loop.config, loop.stepper.method, Path(loop.config.run_dir, "model")
    try:
        # A run that an earlier release began keeps its concepts and its confidence.
        may_change = loop.notes.get("refines_model", False)
        findings = Review(method, loop.feed, splits, description, folder).of(weights, may_change, adaptation)
    except InputError as error:  # the model is worth storing even so
        save_with_extras(folder, description, weights, {})
        raise TrainingError(f"{folder} holds the model, but it could not be judged or calibrated. {error}") from error
    description.verdict = Verdict.of(findings.adaptation)
    extras = {MEMORY: method.source_memory, FAMILIAR: findings.familiarity}
    save_with_extras(
        folder, description, findings.weights, {name: own._asdict() for name, own in extras.items() if own}
    )
    # Names are offered only by images that the text model has seen already, so that it costs little.
    seen = splits.target if "names" in method.target_hints() else splits.source if config.data.concept_words else None
    has_discovered = len(method.model.concept_names) - len(findings.dropped) > method.model.labelled_concepts
    if seen and has_discovered and not read_suggestions(folder, description.weights_sha256):
        stored = StoredModel.open(folder, str(loop.stepper.device), config.method)
        reader = loop.feed.reader
        reader.how = dataclasses.replace(reader.how, across_ranks=False)  # the other ranks are done
        stored.suggest_names(seen, text_model=reader)
    return findings


def _inherit_names(init: Path, folder: Path) -> None:
    """For a run whose concepts are still those of `init`, which may be gone by now."""
    with contextlib.suppress(InputError):
        if names := read_names(find_model(init)):
            write_names(folder, names | read_names(folder))


def _without_class_rows(scores: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_class_rows(value) if isinstance(value, dict) else value
        for key, value in scores.items()
        if key != "class_accuracy"
    }
