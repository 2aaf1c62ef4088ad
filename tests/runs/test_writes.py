"""Outputs are whole or absent: through links and pipes, beside another writer, and on a full disk."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event

import trainer
from data_shards.own_outputs import remember
from tests.support import TEST_IMAGES, TINY_RUN, contents, files_limited_to, flags
from trainer.commands.cli import main
from trainer.engine.event_file import WholeSummaryWriter
from trainer.explain.predictor import Predictor
from trainer.methods.rce import Rce
from trainer.plumbing import files


@pytest.fixture
def predict(tiny_run, task):
    return lambda out, images=task / "test": main(["predict", str(tiny_run), str(images), f"--out={out}"])


def test_links_and_pipes_are_written_through(predict, tmp_path):
    (tmp_path / "link.csv").symlink_to("plain.csv")
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path.read_bytes, tmp_path / "pipe")
        assert predict(tmp_path / "pipe") == predict(tmp_path / "link.csv") == 0
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "pipe").is_fifo()
    assert received.result() == (tmp_path / "plain.csv").read_bytes()
    assert received.result().count(b"\r\n") == 1 + TEST_IMAGES


def test_two_predictions_on_one_file_are_each_whole(predict, picture, tmp_path, monkeypatch):
    out, answers, seen = tmp_path / "out.csv", Predictor.answers, []

    def overtaken(self, prediction):
        monkeypatch.setattr(Predictor, "answers", answers)
        seen.extend([predict(out, picture), len(out.read_text().splitlines())])
        return answers(self, prediction)

    monkeypatch.setattr(Predictor, "answers", overtaken)
    assert predict(out) == 0 and seen == [0, 2]
    assert len(out.read_text().splitlines()) == 1 + TEST_IMAGES and list(tmp_path.iterdir()) == [out]


def test_a_place_that_cannot_be_written_is_named(predict, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert predict(tmp_path / "file/out.csv") == 2
    assert "file/out.csv could not be written" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ("predict . {images} --out out.csv", "out.csv"),
        ("report . --out out.html", "out.html"),
        ("export . --out out.pt2", "out.pt2"),
        ("name . concept_0=" + "w" * 300, "model/names.json"),
        ("train --config config.yaml", "config.yaml"),
    ],
    ids=lambda words: words[:7],
)
def test_a_full_disk_gives_a_message_and_harms_nothing(copy, task, monkeypatch, capsys, words, file):
    monkeypatch.chdir(copy)
    if file.startswith("out"):
        Path(file).write_text("earlier")
        remember(Path(file))
    before = contents(copy)
    with files_limited_to(200):
        status = main([word.format(images=task / "test") for word in words.split()])
    assert status == 1 and f"{file} could not be written (File too large)" in capsys.readouterr().err
    assert contents(copy) == before


@pytest.mark.parametrize("file", ["model.safetensors", "model.json", "metrics.json"])
def test_a_disk_that_fills_in_the_last_save_leaves_a_whole_model(copy, monkeypatch, capsys, file):
    def filling(path, write=files.written_atomically):
        return write(Path("/dev/full") if path.name.replace(".next", "model") == file else path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "written_atomically", filling)
        assert main(["train", f"--config={copy / 'config.yaml'}", "--steps=3"]) == 1
    assert f"{file} could not be written (No space left on device)" in capsys.readouterr().err
    assert trainer.load(copy).description.step == (3 if file == "metrics.json" else 2)


def test_tensorboard_keeps_whole_records_on_a_full_disk(tmp_path, capsys):
    main(["recipes"])  # sends warnings to the terminal
    with files_limited_to(1000), WholeSummaryWriter(tmp_path, 1) as writer:
        for step in range(1, 100):
            writer.add_scalar("loss", step / 4, step)
    assert capsys.readouterr().err.count("TensorBoard's curves end here") == 1
    curve = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert 10 < len(curve) < 99 and all(point.value == point.step / 4 for point in curve)
    (content,) = contents(tmp_path).values()
    while content:  # a length, its checksum, an event, its checksum
        size = int.from_bytes(content[:8], "little")
        assert len(content) >= size + 16 and Event.FromString(content[12 : 12 + size]).wall_time
        content = content[size + 16 :]


def test_a_resumed_run_hides_the_curves_that_it_repeats(tmp_path):
    for first, last in ((1, 5), (3, 4)):
        with WholeSummaryWriter(tmp_path, first) as writer:
            for step in range(first, last + 1):
                writer.add_scalar("loss", first, step)
    curve = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in curve] == [(1, 1), (2, 1), (3, 3), (4, 3)]


def test_a_killed_data_worker_gives_a_message(task, tmp_path, monkeypatch, capsys):
    others, forward = set(multiprocessing.active_children()), Rce.forward

    def killing(*arguments):
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        return forward(*arguments)

    monkeypatch.setattr(Rce, "forward", killing)
    assert main(["train", *flags(task, tmp_path, TINY_RUN | {"loader": "workers", "workers": 1, "steps": 9})]) == 1
    assert "error: A data worker died" in capsys.readouterr().err
