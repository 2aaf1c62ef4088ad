import http.server
import io
import threading
import urllib.request
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from data_shards import pack
from data_shards.sources import download


def _picture(seed, size=(24, 20)):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def _encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def _write_images(folder, names, size=(24, 20)):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _picture(seed, size).save(folder / name)
    return folder


@pytest.fixture(scope="session")
def picture():
    """picture(seed, size) is a smooth random image."""
    return _picture


@pytest.fixture(scope="session")
def encoded():
    return _encoded


@pytest.fixture(scope="session")
def write_images():
    """write_images(folder, names) saves a different picture under each name."""
    return _write_images


@pytest.fixture(scope="session")
def contents():
    """contents(images) maps each name to its class and its concepts by name."""

    def describe(images):
        return {
            images.name(i): (
                images.class_names[label] if label >= 0 else None,
                dict(zip(images.concept_names, images.concepts[i].tolist(), strict=True)),
            )
            for i, label in enumerate(images.labels)
        }

    return describe


@pytest.fixture
def pets(tmp_path):
    return _write_images(tmp_path / "pets", ["cat/1.jpg", "cat/2 b.jpg", "dog/3.jpg", "dog/4.png"])


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """42 JPEGs and PNGs of different sizes, in 3 classes with 2 concepts, in 5 shards."""
    folder = tmp_path_factory.mktemp("photos")
    for i in range(42):
        path = folder / "images" / "abc"[i % 3] / f"{i}.{'png' if i % 5 == 0 else 'jpg'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        _picture(i, (70 + i, 100 - i)).save(path)
    (folder / "concepts.csv").write_text("class,round,red\na,1,0\nb,0,\nc,1,1\n")
    return pack(folder / "images", folder / "shards", concepts=folder / "concepts.csv", shard_size=10, workers=1)


@pytest.fixture(scope="session")
def thumbnails(tmp_path_factory):
    """30 small images of one size, which the memory loader crops a batch at a time."""
    folder = tmp_path_factory.mktemp("thumbnails")
    _write_images(folder / "images", [f"{i % 2}/{i}.png" for i in range(30)], (28, 24))
    return pack(folder / "images", folder / "shards")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails a test that would download from anywhere but its own server."""
    real = urllib.request.urlopen

    def urlopen(url, **options):
        assert url.startswith("http://127.0.0.1:"), f"a test tried to reach {url}"
        return real(url, **options)

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_WAITS", (0, 0, 0))


@pytest.fixture
def server(tmp_path):
    """Serves `folder` at `url`. Each entry of `faults` spoils one request: an HTTP status, or "cut"."""
    state = SimpleNamespace(folder=tmp_path / "served", faults=[], requests=Counter())
    state.folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            state.requests[self.path] += 1
            self.fault = state.faults.pop(0) if state.faults else None
            if isinstance(self.fault, int):
                self.send_error(self.fault)
            else:
                super().do_GET()

        def copyfile(self, source, target):
            target.write(source.read(100 if self.fault == "cut" else -1))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=state.folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{httpd.server_port}"
        yield state
        httpd.shutdown()
