"""A run from its settings to its results. Quick checks come first, then slow work, then the ranks meet."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

import concept_kernels
from trainer.collectives import from_first_rank, gather_rows
from trainer.config import Config
from trainer.data.inputs import concept_phrases
from trainer.data.splits import Splits, check_paths, open_splits
from trainer.distributed.allocator import keep_freed_memory
from trainer.distributed.launch import Launch, explaining_lost_ranks, shorten_timeout
from trainer.distributed.meeting import check_same_job, wait_for_first_rank
from trainer.distributed.stopping import stopping_at_once
from trainer.distributed.threads import share_cores
from trainer.distributed.watchdog import Watchdog
from trainer.engine import speed_ups
from trainer.engine.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from trainer.engine.feed import Feed
from trainer.engine.graph import GraphStepper
from trainer.engine.loop import Loop
from trainer.engine.selection import Selection
from trainer.engine.starting_point import (
    absent_source,
    inherit_concept_count,
    inherited_conversion,
    initial_memory,
    take_initial_weights,
    with_inherited_settings,
)
from trainer.engine.stepper import Stepper
from trainer.engine.teaching import Stopped, Teaching
from trainer.engine.updates import UpdatesStepper, has_own_updates
from trainer.errors import InputError
from trainer.finishing.results import write_results
from trainer.methods import method_class, source_digest
from trainer.methods.base import Method
from trainer.methods.building import build_method, resolve_auto
from trainer.models import batch_norm
from trainer.models.backbones import Timm
from trainer.models.small_maps import speed_up_small_maps
from trainer.storage import run_folder
from trainer.storage.model import describe_model
from trainer.storage.opening import stored_architecture
from trainer.storage.run_lock import RunLock
from trainer.words.concepts import TEMPLATES
from trainer.words.reader import Reader

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    metrics: dict[str, Any] | None
    """The content of metrics.json, on the first rank of a finished run."""
    stopped: bool = False


def train(config: Config) -> Outcome:
    """Train, or resume, the run that `config` describes. Under a launcher every rank calls this."""
    launch = Launch.read(config)
    check_paths(config.data)
    if phrases := concept_phrases(config.data):
        Reader(config.text_model).check_lengths(phrases, TEMPLATES, f"data.concept_words: {config.data.concept_words}")
    config = with_inherited_settings(config)
    share_cores(config.threads, launch.device)
    joined_before = dist.is_initialized()
    claim = run_folder.claim(config) if launch.rank == 0 else contextlib.nullcontext()
    with claim as lock, stopping_at_once(launch.rank):
        # Packing, downloads and builds take file locks, so they happen once and under no collective's time-out.
        needs_concepts = method_class(config.method).needs_concept_labels
        splits = open_splits(config.data, needs_concepts, absent_source(config), inherited_conversion(config))
        config = resolve_auto(config, splits.source)
        inherit_concept_count(config, splits.source)
        if launch.rank == 0:
            run_folder.check_same_experiment(config)
        method = build_method(config, splits, stored_architecture(config))
        if launch.deepspeed:
            _check_zero(config, method)
        speed_ups.refuse_the_impossible(config, launch, method)
        feed = Feed(config, splits, method.streams(), launch, method)
        native = concept_kernels.backend(launch.device) == "native"
        with explaining_lost_ranks(config):
            accelerator = launch.start(config)
            with Watchdog(config.distributed.timeout) as watchdog:
                check_same_job(_job(config, splits), config.distributed.startup_timeout)
                outcome = _train(config, launch, accelerator, method, splits, feed, native, lock, watchdog)
                wait_for_first_rank(config.distributed.startup_timeout)
    if dist.is_initialized() and not joined_before:
        dist.barrier()  # a rank that left early could make the launcher end the one that is still writing
        dist.destroy_process_group()
    return outcome


def prepare_stepper(
    config: Config, launch: Launch, accelerator: Accelerator, method: Method, feed: Feed, resumed: Checkpoint | None
) -> tuple[Stepper, dict[str, Any]]:
    """Put the method on its device and under its engine. Also returns what the method reports of its data."""
    if launch.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif launch.world_size == 1:  # several CPU ranks have to share their machine's memory
        keep_freed_memory()
    batch_norm.apply_policy(method, config.network.batch_norm, launch.device, method.second_derivatives)
    if config.batch_size == launch.world_size * config.accumulate and batch_norm.local_layers(method):
        raise InputError("batch_size leaves one image per rank, too few for batch norm. Raise it, or freeze the norm.")
    method_facts: dict[str, Any] = {"init": take_initial_weights(method, config)} if config.init and not resumed else {}
    if not config.data.source or (config.init and not resumed and method.remembers_source):
        method.source_memory = initial_memory(config)
    method.to(launch.device).draws_balanced = config.data.balanced
    if method.uses_stored_features and not resumed:
        feed.expect_features(method.model.first_backbone())
    method_facts |= feed.use_words(method.soft_concepts)
    method_facts |= method.setup(feed.images, feed.eval_view, config.seed)
    if method.uses_stored_features and resumed:  # the backbone may have come from `init`, and the labels are there
        _restore_weights(config, method, resumed, strict=False)
    method.read_words(feed.images, feed.reader)
    if method.uses_stored_features:
        method.teach = Teaching(config, launch, accelerator, feed)
        method_facts |= _read_features(method, feed)
    if resumed:
        _restore_weights(config, method, resumed, strict=True)
    ran_with = resumed.notes.get("ran_with") if resumed else None
    compiles = speed_ups.compiles(config, launch, method, method.backbone_images(feed.batch_sizes), ran_with)
    if launch.device.type == "cpu" and not compiles:
        for backbone in (module for module in method.modules() if isinstance(module, Timm)):
            speed_up_small_maps(backbone)
    captures = speed_ups.captures(config, launch, method, resumed.step if resumed else 0)
    if method.uses_stored_features:  # a head needs no micro-batches, which would change losses that compare rows
        config = config.model_copy(update={"accumulate": 1})
    stepper = _stepper_class(launch, method, captures)(accelerator, method.train(), config, launch.precision)
    if compiles:
        stepper.compile_backbones()
    stepper.restore(resumed.optimizer if resumed else None)
    return stepper, method_facts


def _restore_weights(config: Config, method: Method, resumed: Checkpoint, strict: bool) -> None:
    try:
        method.load_state_dict(resumed.weights, strict=strict)
    except RuntimeError as error:
        raise InputError(
            f"{config.run_dir} holds another experiment: its checkpoint does not fit these settings. "
            f"Undo any edits to its {run_folder.CONFIG}, or choose another run_dir."
        ) from error


def _read_features(method: Method, feed: Feed) -> dict[str, Any]:
    backbone = method.model.first_backbone()
    if not backbone.pretrained and not feed.config.init:
        _log.warning("The backbone is frozen and has random weights. Leave backbone out, or give a pretrained one.")
    table = feed.use_features(backbone)
    facts = {
        "features": {"images": len(table), "computed": table.computed, "precision": table.precision},
        "images_per_second": table.computed / table.seconds if table.computed else 0.0,  # no step runs the backbone
    }
    return facts | method.read_features(feed.images, table.of)


def _train(
    config: Config,
    launch: Launch,
    accelerator: Accelerator,
    method: Method,
    splits: Splits,
    feed: Feed,
    native: bool,
    lock: RunLock | None,
    watchdog: Watchdog,
) -> Outcome:
    check_lock = lock.check_still_held if lock else lambda: None
    checkpoints = Checkpoints(Path(config.run_dir, "checkpoints"), config.keep_checkpoints, check_lock)
    resumed = _checkpoint_to_resume(config, launch, checkpoints, splits)
    if config.accumulate > 1 and method.compares_rows and not resumed:
        raise InputError(
            f"accumulate: {config.method} compares the images of a batch with each other, so micro-batches would "
            "change what it learns. Leave it out; more ranks or network.activation_checkpointing save memory too."
        )
    try:
        stepper, method_facts = prepare_stepper(config, launch, accelerator, method, feed, resumed)
    except Stopped as stop:
        _log.info("Stopped with a checkpoint of the teacher. Run the same command again to go on.")
        return Outcome(stop.exit_status, None, stopped=True)
    watchdog.stalled_seconds = stepper.stalled_seconds

    selection = Selection(config, stepper, splits, feed)
    notes: dict[str, Any] = {"fingerprints": splits.training_fingerprints(), "refines_model": True}
    if resumed:
        notes, selection.weights = resumed.notes, resumed.selected_weights
        selection.history = notes.pop("evaluations")
    test = splits.test and splits.test.fingerprint
    if notes.get("test_fingerprint") != test:
        selection.forget_test_scores()
    notes["test_fingerprint"] = test
    if (code := source_digest(config.method)) and notes.setdefault("method_source", code) != code:
        edited = f"{config.method} has been edited since this run began. To train it anew, choose another run_dir."
        if resumed and resumed.step >= config.steps:  # the old weights' result would pass for the new code's
            raise InputError(edited)
        _log.warning("%s", edited)
    notes["settings"], notes["working_directory"] = config.as_written(), str(Path.cwd())
    notes["model"] = describe_model(config, method, splits, step=0, steps=config.steps).model_dump(mode="json")
    if config.init:
        method_facts["init"] = notes.setdefault("init", method_facts.get("init"))
    if "adaptation" in method_facts:  # a resumed run has not labelled again
        method_facts["adaptation"] = notes.setdefault("adaptation", method_facts["adaptation"])
    loop = Loop(config, stepper, feed, selection, checkpoints, notes, resumed.step if resumed else 0)
    del resumed  # frees a copy of the weights and the optimiser's state

    all_native = bool(gather_rows(torch.tensor([int(native)], device=launch.device)).all())
    facts = {
        "engine": stepper.name,
        "world_size": launch.world_size,
        "device": launch.device.type,
        "precision": launch.precision,
        "threads": torch.get_num_threads(),
        "loader": feed.loader,
        "kernels": "native" if all_native else "fallback",
        "compiled": stepper.compiled,
    }
    weights = method.model.first_backbone().published_weights
    if launch.rank == 0:
        check_lock()
        run_folder.write_config(config)
        _announce(config, weights or config.backbone, facts, loop.step)
        if not loop.finished:
            _warn_of_other_rounding(notes.get("ran_with", facts), facts)
    notes["ran_with"] = dict(facts)
    facts |= {"resumed_from_step": loop.step, "data": splits.protocol, **method_facts}
    facts |= {"backbone_weights": weights} if weights else {}
    shorten_timeout(config.distributed.timeout, stepper.process_groups())

    with contextlib.closing(stepper):
        status = 0 if loop.finished else loop.run()
        facts |= stepper.facts()
    if not loop.finished:
        _log.info("Stopped at step %d with a checkpoint. Run the same command again to go on.", loop.step)
        return Outcome(status, None, stopped=True)
    if launch.rank == 0:
        method.after_run()
        check_lock()
    return Outcome(0, write_results(loop, splits, facts))


def _check_zero(config: Config, method: Method) -> None:
    reason = method.no_zero
    if reason is None and has_own_updates(method):
        reason = "chooses the gradients and parameters of each update itself, and DeepSpeed updates all from one loss"
    if reason:
        raise InputError(f"{config.method} cannot run under ZeRO: it {reason}. Use DDP, as in launch/multi_gpu.yaml.")


def _stepper_class(launch: Launch, method: Method, captures: bool) -> type[Stepper]:
    if captures:
        return GraphStepper
    if not launch.deepspeed:
        return UpdatesStepper if has_own_updates(method) else Stepper
    from trainer.engine.zero import ZeroStepper

    return ZeroStepper


def _job(config: Config, splits: Splits) -> dict[str, Any]:
    """What all ranks must have in common. Paths and the means of loading may differ between machines."""
    sets = {f"the {name} images or their labels": images.fingerprint for name, images in splits.sets().items()}
    own = {"data", "run_dir", "init", "backbone", "text_model", "loader", "workers", "threads"}
    return sets | {f"the setting {name}": value for name, value in config.as_written().items() if name not in own}


def _checkpoint_to_resume(
    config: Config, launch: Launch, checkpoints: Checkpoints, splits: Splits
) -> Checkpoint | None:
    name = from_first_rank(path.name if launch.rank == 0 and (path := checkpoints.newest_whole()) else None)
    if name is None:
        results = (Path(config.run_dir, name) for name in ("metrics.json", "model/model.safetensors"))
        if launch.rank == 0 and any(file.exists() for file in results):
            raise InputError(
                f"{config.run_dir} holds a finished run whose checkpoints are gone. Choose another run_dir."
            )
        return None
    checkpoint = read_checkpoint(checkpoints.folder / name)
    before, now = checkpoint.notes["fingerprints"], splits.training_fingerprints()
    if changed := [split for split in before | now if before.get(split) != now.get(split)]:
        raise InputError(
            f"{config.run_dir} holds a run on other data: the {changed[0]} images or their labels have changed. "
            "Choose another run_dir."
        )
    if checkpoint.step > config.steps:
        raise InputError(
            f"steps: {config.run_dir} is already at step {checkpoint.step}. Raise steps, or choose another run_dir."
        )
    return checkpoint


def _warn_of_other_rounding(before: dict[str, Any], now: dict[str, Any]) -> None:
    before = now | before
    if changes := [f"{key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]]:
        _log.info("The run goes on, but not bit for bit as an unbroken one would: %s.", "; ".join(changes))


def _announce(config: Config, backbone: str, facts: dict[str, Any], step: int) -> None:
    size = config.data.image_size
    print(f"{config.method} with {backbone} at {size} px, into {config.run_dir}")
    said = (key if value is True else f"{key.replace('_', ' ')} {value}" for key, value in facts.items() if value)
    print(", ".join(said), flush=True)
    if step:
        print(f"Resuming from step {step} of {config.steps}.", flush=True)
