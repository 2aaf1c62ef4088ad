"""Whatever is done to run folders, in any order, each answers as an unbroken run of its length would, or refuses."""

import contextlib
import csv
import io
import itertools
import json
import os
import shutil
from dataclasses import dataclass, field
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import trainer
from tests.support import TINY_RUN, checkpoints_of, contents, flags, run
from trainer.commands.cli import main
from trainer.storage.run_lock import LEASE

LONGEST = 5
NO_PROCESS = 2**22  # Linux's numbers end just below it
SETTINGS = TINY_RUN | {"checkpoint_every": 1, "keep_checkpoints": 2}


@dataclass
class Known:
    """What must be true of a folder."""

    steps: int
    names: dict = field(default_factory=dict)
    damaged: bool = False


def command(*words):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return main(list(map(str, words))), said.getvalue()


@pytest.fixture(scope="module")
def unbroken(task, tmp_path_factory):
    """One image, and the concepts that an unbroken run of each length finds in it."""
    image, concepts = min(task.glob("test/*/*.png")), {}
    for steps in range(1, LONGEST + 1):
        run(task, folder := tmp_path_factory.mktemp("unbroken"), SETTINGS | {"steps": steps})
        concepts[steps] = [f"{value:.6f}" for value in trainer.load(folder).predict(image)[0].concepts.values()]
    assert len(set(map(tuple, concepts.values()))) == LONGEST
    return image, concepts


class RunFolders(RuleBasedStateMachine):
    def __init__(self, task, root, image, concepts):
        super().__init__()
        self.task, self.root, self.image, self.concepts = task, root, image, concepts
        self.new_folders = (root / f"run {number}" for number in itertools.count())
        self.left_behind = {}

    @initialize(kill_at=st.none() | st.integers(0, 14))
    def begin(self, kill_at):
        self.folder = next(self.new_folders)
        self.run = Known(steps=1)
        self.train_with(flags(self.task, self.folder, SETTINGS | {"steps": 1}), kill_at)

    def train_with(self, words, kill_at=None):
        """A kill leaves the disk as it was at that moment: here, at the `kill_at`-th flush of a file or folder."""
        flushes, fsync, remains = itertools.count(), os.fsync, self.root / "remains"

        def flush(descriptor):
            if next(flushes) == kill_at:
                shutil.copytree(self.folder, remains, ignore=shutil.ignore_patterns("tensorboard"))
                lease = remains / LEASE  # it must name a dead process, or the next job waits for it to lapse
                lease.write_text(lease.read_text().replace(f"pid={os.getpid()}", f"pid={NO_PROCESS}"))
            fsync(descriptor)

        with mock.patch("os.fsync", flush):
            status, said = command("train", *words)
        assert status == 0, said
        if remains.exists():
            shutil.rmtree(self.folder)
            remains.rename(self.folder)
        else:
            self.run.damaged = False
            assert self.model_step() == self.run.steps
        self.predict()

    def resuming(self):
        if not (self.folder / "config.yaml").exists():
            return flags(self.task, self.folder, SETTINGS | {"steps": self.run.steps})
        return [f"--config={self.folder / 'config.yaml'}", f"--steps={self.run.steps}"]

    def model_step(self):
        file = self.folder / "model/model.json"
        return json.loads(file.read_text())["step"] if file.exists() else None

    @rule()
    def train(self):
        self.train_with(self.resuming())

    @precondition(lambda self: self.run.steps < LONGEST)
    @rule()
    def extend(self):
        self.run.steps += 1
        self.train_with(self.resuming())

    @precondition(lambda self: self.run.steps < LONGEST and not self.run.damaged)
    @rule(moment=st.sampled_from([10, 11, 9, 8, 12, 7, 6, 5, 3, 0]))
    def kill(self, moment):
        self.run.steps += 1
        self.train_with(self.resuming(), moment)

    @rule()
    def copy(self):
        self.left_behind[self.folder] = contents(self.folder)
        self.folder = shutil.copytree(self.folder, next(self.new_folders))

    @rule()
    def move(self):
        self.left_behind[self.folder] = {}
        self.folder = self.folder.rename(next(self.new_folders))

    @precondition(lambda self: checkpoints_of(self.folder))
    @rule(column=st.integers(0, 2), word=st.sampled_from(["wheels", "輪", "thin stroke"]))
    def name(self, column, word):
        old = self.run.names.get(column, f"concept_{column}")
        status, said = command("name", self.folder, f"{old}={word} {column}")
        assert status == (2 if self.run.damaged else 0), said
        if not status:
            self.run.names[column] = f"{word} {column}"

    @precondition(lambda self: self.model_step() and not self.run.damaged and not any(self.folder.glob("model/.n*")))
    @rule(place=st.floats(0, 0.99), bit=st.integers(0, 7))
    def damage(self, place, bit):
        file = self.folder / "model/model.safetensors"
        content = bytearray(file.read_bytes())
        content[int(place * len(content))] ^= 1 << bit
        file.write_bytes(content)
        self.run.damaged = True
        self.predict()

    @precondition(lambda self: checkpoints_of(self.folder))
    @rule(edit=st.sampled_from([("seed: 0", "seed: 1"), ("lr: 0.001", "lr: 0.1"), ("head_width: 16", "head_width: 8")]))
    def edit_the_settings(self, edit):
        file = self.folder / "config.yaml"
        text = file.read_text()
        file.write_text(text.replace(*edit))
        before = contents(self.folder)
        status, said = command("train", *self.resuming())
        assert status == 2 and "another experiment" in said and contents(self.folder) == before
        file.write_text(text)

    @rule()
    def predict(self):
        status, said = command("predict", self.folder, self.image, "--out", self.root / "out.csv")
        if self.run.damaged or not checkpoints_of(self.folder):
            assert status == 2 and ("damaged" in said) == self.run.damaged, said
            return
        assert status == 0, said
        newest = int(checkpoints_of(self.folder)[-1].name.removeprefix("step-"))
        step = self.model_step() or newest
        assert (f"of step {step}" in said) == (self.model_step() != newest), said
        with (self.root / "out.csv").open(encoding="utf-8") as stream:
            header, row = csv.reader(stream)
        assert header[3:] == [self.run.names.get(column, f"concept_{column}") for column in range(3)]
        assert row[3:] == self.concepts[step]

    def teardown(self):
        assert {folder: contents(folder) for folder in self.left_behind} == self.left_behind


def test_any_history_of_a_run_folder(task, unbroken, tmp_path_factory):
    run_state_machine_as_test(
        lambda: RunFolders(task, tmp_path_factory.mktemp("history"), *unbroken),
        settings=settings(max_examples=6, stateful_step_count=14, phases=[Phase.generate]),
    )


@pytest.mark.parametrize("moment", [9, 11], ids=["before the description", "after it"])
def test_a_kill_in_the_last_save_leaves_the_old_model_or_the_new(task, unbroken, tmp_path, moment):
    folders = RunFolders(task, tmp_path, *unbroken)
    folders.begin(None)
    folders.name(0, "wheels")
    folders.kill(moment)
    folders.kill(9)  # the next save must not lose what this one left
