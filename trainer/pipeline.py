"""A run from its settings to its stored model. Quick checks come first, then slow work, then the ranks meet."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any

import concept_kernels
from trainer.config import Config
from trainer.data.inputs import concept_phrases
from trainer.data.splits import Splits, check_paths, open_splits
from trainer.distributed.launch import Launch, shorten_timeout
from trainer.distributed.stopping import Stopped, stopping_at_once
from trainer.distributed.threads import share_cores
from trainer.engine import starting_point
from trainer.engine.announcing import announce
from trainer.engine.checkpoints import Checkpoints
from trainer.engine.feed import Feed
from trainer.engine.preparing import make_stepper, prepare_method, refuse_the_impossible
from trainer.engine.resuming import checkpoint_to_resume, loop_from
from trainer.finishing.results import write_results
from trainer.methods import method_class
from trainer.methods.base import Method
from trainer.methods.building import build_method, resolve_auto
from trainer.storage import run_folder
from trainer.storage.opening import stored_architecture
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
    config = starting_point.with_inherited_settings(config)
    share_cores(config.threads, launch.device)
    claim = run_folder.claim(config) if launch.rank == 0 else contextlib.nullcontext()
    with claim as lock, stopping_at_once(launch.rank):
        # Open the data. Packing, downloads and builds take file locks, so they happen once, under no time-out.
        config, splits, method = _open(config, launch)
        feed = Feed(config, splits, method.streams(), launch, method)
        concept_kernels.backend(launch.device)
        checkpoints = Checkpoints.of_run(config, lock)
        with launch.meet(config, splits.sets()) as (accelerator, watchdog):
            resumed = checkpoint_to_resume(config, checkpoints, splits)
            try:
                # Compute features, and let the method label the target.
                facts = prepare_method(method, feed, accelerator, resumed)

                # Train.
                stepper = make_stepper(method, feed, accelerator, resumed)
                loop = loop_from(resumed, stepper, feed, splits, checkpoints, facts)
                del resumed  # frees a copy of the weights and the optimiser's state
                facts = announce(loop) | {"data": splits.protocol} | facts
                watchdog.stalled_seconds = stepper.stalled_seconds
                shorten_timeout(config.distributed.timeout, stepper.process_groups())
                facts |= loop.run()
            except Stopped as stop:
                _log.info("Stopped at %s with a checkpoint. Run the same command again to go on.", stop.place)
                return Outcome(stop.exit_status, None, stopped=True)

            # Judge and store.
            checkpoints.before_writing()
            return Outcome(0, write_results(loop, splits, facts))


def _open(config: Config, launch: Launch) -> tuple[Config, Splits, Method]:
    """Also settles the settings that depend on the images."""
    needs_concepts = method_class(config.method).needs_concept_labels
    earlier = starting_point.absent_source(config), starting_point.inherited_conversion(config)
    splits = open_splits(config.data, needs_concepts, *earlier)
    config = resolve_auto(config, splits.source)
    starting_point.inherit_sizes(config, splits.source)
    if launch.rank == 0:
        run_folder.check_same_experiment(config)
    method = build_method(config, splits, stored_architecture(config))
    refuse_the_impossible(config, launch, method)
    return config, splits, method
