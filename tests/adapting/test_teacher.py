"""The small network that `adapt` trains as a teacher."""

import numpy as np
import pytest
import torch
from PIL import Image

from data_shards import open_images
from tests.support import NO_NAMES, REPOSITORY, environment, flags, launcher, metrics_of, run, state_of
from tests.warm import run_ranks
from trainer.adaptation.appearance import Appearance
from trainer.commands.cli import main
from trainer.engine.teaching import Teaching
from trainer.evaluation.differences import differences
from trainer.methods._teacher import SmallTeacher, restyling, why_not_tune
from trainer.methods.adapt import Settings
from trainer.models.teacher_network import Symmetry

TUNED = {"method": "adapt", "adapt.tune": "always", "adapt.teacher_steps": 4, "precision": "fp32"} | NO_NAMES


def drawn(folder, draw, count=40, classes=("a", "b")):
    """Class folders of `draw(label, random)`, which gives [side, side, 3] from 0 to 1."""
    random = np.random.default_rng(len(folder.name))
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(np.uint8(draw(label, random).clip(0, 1) * 255)).save(folder / name / f"{number}.png")
    return open_images(folder)


def blobs(random, cells, side=128):
    coarse = Image.fromarray(random.integers(256, size=(cells, cells), dtype=np.uint8))
    return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))[..., None].repeat(3, 2) / 255


def stripes(label, random):
    """Across or down, so that a quarter turn changes the class."""
    waves = np.sin(np.arange(64) * random.uniform(0.3, 0.9) + random.uniform(0, 6))[:, None].repeat(64, 1)
    return 0.5 + 0.3 * (waves.T if label else waves)[..., None] + 0.05 * random.normal(size=(64, 64, 3))


@pytest.mark.parametrize(
    ("draw", "turns"),
    [(stripes, 2), (lambda label, random: blobs(random, 6 + 14 * label, 64), 4)],
    ids=["stripes", "blobs"],
)
def test_only_turns_that_keep_the_class_are_taught(tmp_path, draw, turns):
    images = drawn(tmp_path, draw)
    teacher = SmallTeacher(images, images.without_labels(), Settings())
    assert teacher.network.symmetry == Symmetry(True, turns) and teacher.view.turns == turns


def test_the_views_and_the_words_follow_the_targets_look(tmp_path):
    source = drawn(tmp_path / "source", lambda _, random: blobs(random, 32), 10)
    target = drawn(tmp_path / "new", lambda _, random: blobs(random, 8) * 0.5 + [0, 0, 0.25], 10)
    view = restyling(Appearance.of(source), Appearance.of(target), Symmetry(), 96)
    assert view.colours[1].mean == (0.25, 0.25, 0.5) and view.magnify[1] > 2
    said = differences(source, target, np.zeros(20, int), source.class_names)["said"]
    assert all(word in said for word in ("darker", "bluer", "lower in contrast", "softer", "coarser", "100% of it"))
    assert differences(source, source, source.labels, source.class_names)["said"].endswith("are alike.")


def test_the_choice_rests_on_the_images(task, tmp_path):
    large, small = drawn(tmp_path, stripes), open_images(task / "source")
    first, second = large.subset(np.arange(40)), large.subset(np.arange(40, 80))
    assert why_not_tune({"source": first, "target": second}, "auto", is_far=True) is None
    assert "knows" in why_not_tune({"source": first, "target": second}, "auto", is_far=False)
    assert "all the source's" in why_not_tune({"source": large, "target": second}, "auto", is_far=True)
    assert "too small" in why_not_tune({"source": small, "target": second}, "auto", is_far=True)


def test_two_ranks_under_zero_train_the_teacher_of_one_and_later_runs_reuse_it(task, tmp_path, monkeypatch):
    pytest.importorskip("deepspeed")
    run(task, tmp_path / "one", TUNED)
    words = [REPOSITORY / "trainer/main.py", *flags(task, tmp_path / "two", TUNED)]
    own_cache = environment(CONCEPTSHIFT_DATA_CACHE=str(tmp_path / "cache"))
    run_ranks(launcher("zero2", 2), words, tmp_path / "log", own_cache)
    one, two = (state_of(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two["tuned_probabilities"], one["tuned_probabilities"], atol=2e-4, rtol=0)
    assert one["tuned_probabilities"].std() > 1e-3
    assert metrics_of(tmp_path / "two")["adaptation"]["teachers"] == ["probe", "tuned"]
    monkeypatch.setattr(Teaching, "_train", None)
    run(task, tmp_path / "again", TUNED | {"adapt.grouped": False})
    assert torch.equal(state_of(tmp_path / "again")["tuned_probabilities"], one["tuned_probabilities"])


def test_a_stopped_teacher_goes_on_exactly(task, tmp_path, monkeypatch):
    run(task, tmp_path / "whole", TUNED)
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr("trainer.distributed.stopping.StopRequests.agreed", lambda _: True)
        assert run(task, tmp_path / "broken", TUNED) is None
    assert [path.name for path in tmp_path.glob("broken/teacher/*/step-*")] == ["step-00000001"]
    run(task, tmp_path / "broken", TUNED)
    torch.testing.assert_close(state_of(tmp_path / "broken"), state_of(tmp_path / "whole"), rtol=0, atol=0)


def test_a_teacher_that_cannot_be_had_stops_the_run(task, tmp_path, capsys):
    assert main(["train", *flags(task, tmp_path, TUNED | {"adapt.teacher_weights": tmp_path / "none"})]) == 2
    assert "--adapt.tune never does without it" in capsys.readouterr().err
