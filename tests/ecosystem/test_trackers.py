"""The real libraries, offline and with their telemetry off."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import TINY_RUN, flags, run
from trainer.commands.cli import main

SETTINGS = TINY_RUN | {"log_every": 1}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CACHE", "CONFIG", "DATA")},
    }.items():
        monkeypatch.setenv(name, value)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def wandb_records(file):
    """A file is a header of 7 bytes, then blocks of LevelDB's log format, each record in one or more pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, record = file.read_bytes(), 7, b""
    while position + 7 <= len(content):
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        record += content[position + 7 : position + 7 + length]
        position += 7 + length
        position += room if (room := -position % 2**15) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_both_get_tensorboards_curves_and_a_resumed_run_stays_one_run(task, tmp_path):
    import mlflow

    folder = tmp_path / "run"
    for steps in (2, 4):
        run(task, folder, SETTINGS | {"steps": steps, "trackers": "mlflow,wandb"})
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    expected = {event.step: event.value for event in events.Scalars("loss/total")}
    assert list(expected) == [1, 2, 3, 4]

    client = mlflow.MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("conceptshift").experiment_id])
    assert logged.info.status == "FINISHED" and logged.data.params["rce.concepts"] == "3"
    history = client.get_metric_history(logged.info.run_id, "loss/total")
    assert {point.step: point.value for point in history} == pytest.approx(expected)

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.history.item} for one in records
    ]
    assert {row["step"]: row["loss/total"] for row in rows if "loss/total" in row} == pytest.approx(expected)
    assert len({file.name for file in files}) == 1
    assert any(item.key == "rce.concepts" for one in records for item in one.config.update)


def test_a_tracker_that_cannot_start_is_a_mistake_and_a_later_failure_is_not(task, tmp_path, monkeypatch, capsys):
    import mlflow

    words = ["train", *flags(task, tmp_path / "run", SETTINGS | {"trackers": "mlflow"})]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://place")
    assert main(words) == 2 and "mlflow did not start" in capsys.readouterr().err
    assert main([*words, "--trackers=mlfow"]) == 2 and "wandb" in capsys.readouterr().err

    def refuse(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(mlflow, "log_metrics", refuse)
    assert main(words) == 0 and capsys.readouterr().err.count("its curves end here") == 1
