"""Trains a method's teacher in the one loop, before the method itself, and keeps it in the cache for other runs."""

import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from data_shards import ImageSet, Stream
from data_shards.storage import cache_folder, unwritable, written_atomically
from trainer.collectives import from_first_rank
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.distributed.launch import Launch
from trainer.distributed.stopping import Stopped
from trainer.engine.checkpoints import Checkpoints, read_checkpoint
from trainer.engine.feed import Feed
from trainer.engine.loop import Loop
from trainer.engine.selection import Selection
from trainer.engine.stepper import Stepper
from trainer.features.table import FeatureTable
from trainer.methods._teacher import BATCH_SIZE, OPTIMISER, SmallTeacher
from trainer.models import batch_norm
from trainer.plumbing.files import json_digest

FORMAT = "conceptshift-teacher 1"
_CHECKPOINT_EVERY = 100
_log = logging.getLogger(__name__)


class _Replicated(Stepper):
    """A teacher is small, so every rank holds all of it, also where the run itself is under ZeRO."""

    def _join_ranks(self) -> None:
        is_alone = self.accelerator.num_processes == 1
        self.wrapped = self.gateway if is_alone else DistributedDataParallel(self.gateway)
        self.name = "single" if is_alone else "ddp"


@dataclasses.dataclass
class Teaching:
    config: Config
    launch: Launch
    accelerator: Accelerator
    feed: Feed

    def __call__(self, teacher: SmallTeacher, images: ImageSet) -> Callable[[ImageSet], Tensor]:
        """All ranks call it. Returns the trained teacher's features of any of these images."""
        first_weights = hashlib.sha256(save(_plain(teacher.model.state_dict()))).hexdigest()
        name = json_digest(
            [FORMAT, teacher.lesson(self._batch_size), first_weights, self.config.seed, self.launch.precision]
        )[:24]
        name, folder = from_first_rank(name), cache_folder() / "teachers"
        weights = from_first_rank(_stored(folder, name) if self.launch.rank == 0 else None)
        teacher.to(self.launch.device)
        batch_norm.apply_policy(teacher, "synchronised", self.launch.device)
        if weights is None:
            work = Path(self.config.run_dir, "teacher")
            weights = from_first_rank(self._train(teacher, work, name))
            if self.launch.rank == 0:
                _store(folder, name, weights)
                shutil.rmtree(work / name, ignore_errors=True)
        teacher.model.load_state_dict(weights)
        teacher.settle()
        teacher.model.load_state_dict(from_first_rank(_plain(teacher.model.state_dict())))  # to the last bit
        how = dataclasses.replace(self.feed.reader.how, title="teacher", companion=None, compile=False)
        return FeatureTable(teacher.network, teacher.eval_view, [images], how).of

    @property
    def _batch_size(self) -> int:
        return -(-BATCH_SIZE // self.launch.world_size) * self.launch.world_size

    def _train(self, teacher: SmallTeacher, work: Path, name: str) -> dict[str, Tensor]:
        launch, steps = self.launch, teacher.settings.teacher_steps
        own = {"steps": steps, "batch_size": self._batch_size, "accumulate": 1}
        own |= {"eval_every": steps, "checkpoint_every": _CHECKPOINT_EVERY, "log_every": 25, "patience": 0}
        others = {"optim": OPTIMISER, "run_dir": str(work), "select": "last", "profile": False, "trackers": []}
        config, splits = self.config.model_copy(update=own | others), Splits(teacher.source)
        feed = Feed(config, splits, {}, launch)
        feed.streams = {"source": Stream(teacher.source, config.batch_size, {"train": teacher.view}, balanced=True)}
        checkpoints = Checkpoints(work / name, keep=1)
        newest = from_first_rank(checkpoints.newest_whole() if launch.rank == 0 else None)
        resumed = read_checkpoint(newest) if newest else None
        if resumed:
            teacher.load_state_dict(resumed.weights)
        stepper = _Replicated(self.accelerator, teacher.train(), config, launch.precision)
        stepper.restore(resumed.optimizer if resumed else None)
        selection = Selection(config, stepper, splits, feed)
        loop = Loop(config, stepper, feed, selection, checkpoints, {}, resumed.step if resumed else 0)
        _log.info("A small network learns the source in the target's style, once. --adapt.tune never does without it.")
        try:
            with torch.enable_grad():
                loop.run()
        except Stopped as stop:
            raise Stopped(stop.exit_status, f"the teacher's {stop.place}") from None
        return stepper.weights(teacher.model)


def _plain(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.cpu().contiguous() for name, value in weights.items()}


def _stored(folder: Path, name: str) -> dict[str, Tensor] | None:
    """A file is named after its own checksum, so a damaged one is passed over."""
    for file in sorted(folder.glob(f"{name}-*.safetensors")):
        content = file.read_bytes()
        if file.stem.endswith(hashlib.sha256(content).hexdigest()[:32]):
            return load(content)
    return None


def _store(folder: Path, name: str, weights: dict[str, Tensor]) -> None:
    content = save(weights, {"format": FORMAT})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with written_atomically(folder / f"{name}-{hashlib.sha256(content).hexdigest()[:32]}.safetensors") as file:
            file.write(content)
    except OSError as error:
        raise unwritable(folder, error) from None
