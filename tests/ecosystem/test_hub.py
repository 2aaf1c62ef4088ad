"""The real client, against a server of our own on the loopback interface."""

import shutil
import socket
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

import trainer
from data_shards import DataError, check_spec, open_images
from tests.ecosystem.stand_in_hub import Hub
from trainer.commands.cli import main


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.address)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        look_up = socket.getaddrinfo

        def only_the_stand_in(host, port, *more, **options):
            assert (host, port) == server.server_address
            return look_up(host, port, *more, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        yield server
        server.shutdown()


def test_a_data_set_comes_by_name_with_its_classes_and_only_its_split(
    hub, hugging_face_set, model, task, tmp_path, monkeypatch
):
    hugging_face_set.to_parquet(tmp_path / "part.parquet")
    content = (tmp_path / "part.parquet").read_bytes()
    hub.repos["lab/digits"] = {f"data/{split}-00000-of-00001.parquet": content for split in ("train", "test")}
    check_spec("hf:lab/digits:test")
    assert not hub.downloads
    images = open_images("hf:lab/digits:test")
    assert images.class_names == ("two", "zero", "three", "one") and images.title == "hf:lab/digits"
    assert hub.downloads == ["data/test-00000-of-00001.parquet"]
    assert model.evaluate("hf:lab/digits:test")["class_accuracy"] == model.evaluate(task / "test")["class_accuracy"]
    assert model.frame("hf:lab/digits:test")["path"][0].startswith("hf:lab/digits:test/")
    for spec, cause in (
        ("hf:lab/digits:val", "splits 'train', 'test'"),
        ("hf:lab/digits", "as in hf:lab/digits:train"),
        ("hf:lab/other:test", "could not be fetched"),
        ("hf:digits", "Write hf:OWNER/NAME"),
    ):
        with pytest.raises(DataError, match=cause):
            open_images(spec)
    assert len(hub.downloads) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_images("hf://datasets/lab/digits:test").fingerprint == images.fingerprint


def test_class_folders_and_archives_on_the_hub_are_read_as_on_a_disk(hub, task, files, tmp_path):
    hub.repos["lab/folders"] = {f"test/{file.parent.name}/{file.name}": file.read_bytes() for file in files}
    shutil.make_archive(tmp_path / "test", "zip", task / "test")
    hub.repos["lab/zipped"] = {"data/test.zip": (tmp_path / "test.zip").read_bytes(), "README.md": b"Digits"}
    for name in hub.repos:
        assert open_images(f"hf:{name}:test").fingerprint == open_images(task / "test").fingerprint


def test_a_pushed_model_opens_by_name_and_then_offline(hub, model, files, monkeypatch, capsys):
    assert main(["push", str(model.run_dir), "lab/digits"]) == 0
    assert "(private)" in capsys.readouterr().out and not hub.public
    assert sum("/commit/" in path for path in hub.writes) == 1
    assert "trainer.load('hf:lab/digits')" in hub.repos["lab/digits"]["README.md"].decode()
    hub.writes.clear()
    loaded = trainer.load("hf:lab/digits")
    assert loaded.predict(files) == model.predict(files) and loaded.verdict == model.verdict
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert main(["explain", "hf:lab/digits", str(files[0])]) == 0 and not hub.writes


def test_a_push_replaces_all_of_the_last_one_and_nothing_else(hub, model, monkeypatch):
    hub.repos |= {"lab/old": {"model.json": b"{}", "audit.json": b"{}", "notes.txt": b""}, "lab/open": {}}
    hub.repos["lab/bert"] = {"model.safetensors": b"theirs"}
    hub.public.add("lab/open")
    model.push("lab/old")
    assert "audit.json" not in hub.repos["lab/old"] and "notes.txt" in hub.repos["lab/old"]
    for name, cause in (("lab/open", "is public"), ("lab/bert", "another kind"), ("digits", "OWNER/NAME")):
        with pytest.raises(trainer.InputError, match=cause):
            model.push(name)
    assert not hub.repos["lab/open"] and "(public)" in model.push("lab/open", public=True)
    with pytest.raises(trainer.InputError, match="not a conceptshift model"):
        trainer.load("hf:lab/bert")
    assert not hub.downloads
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(trainer.InputError, match="hf auth login"):
        model.push("lab/new")


def test_a_saved_folder_is_whole_and_names_no_path(hub, task, settings, dinov2, files, tmp_path):
    backbone = shutil.copytree(dinov2, tmp_path / "backbone")
    source = shutil.copytree(task / "source", tmp_path / "labelled")
    (source / "zero").rename(source / "<b>[a](b)|*c*")
    own = {"backbone": backbone, "data.source": source, "run_dir": tmp_path / "run", "steps": 2}
    model = trainer.train(settings | own)
    model.name_concepts({model.concept_names[0]: "ring"})
    assert main(["save", str(model.run_dir), "--out", str(tmp_path / "handed")]) == 0
    assert main(["save", str(model.run_dir), "--out", str(source)]) == 2
    expected = model.predict(files)
    for folder in (backbone, source, model.run_dir):
        shutil.rmtree(folder)
    assert trainer.load(tmp_path / "handed").predict(files) == expected and not hub.downloads
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "handed").iterdir())

    from markdown_it import MarkdownIt

    card = huggingface_hub.ModelCard.load(tmp_path / "handed/README.md")
    page = MarkdownIt().enable("table").render(card.text)
    assert card.data.library_name == "conceptshift" and "&lt;b&gt;[a](b)|*c*" in page and "source: labelled" in page
    assert "<td>ring</td>\n<td>discovered in training, named afterwards</td>" in page
    assert "&lt;b&gt;[a](b)" in model._repr_html_() and "<b>[a]" not in model._repr_html_()
