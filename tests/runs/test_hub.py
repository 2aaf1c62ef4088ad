"""Published models: nothing is guessed, and what is cached is used without the network."""

import http.server
import json
import shutil
import threading

import huggingface_hub.constants
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from data_shards import View
from tests.support import spec
from trainer.errors import InputError
from trainer.features.store import FeatureStore
from trainer.models.backbones import build_backbone
from trainer.models.text_encoder import TextEncoder


@pytest.fixture
def requests(monkeypatch):
    """What a hub that refuses everything was asked for."""
    seen = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_error(403)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (
            ("ENDPOINT", address),
            ("HUGGINGFACE_CO_URL_TEMPLATE", template),
            ("HF_HUB_OFFLINE", False),
        ):
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        yield seen
        server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Lays a model's folder into an empty hub cache, and returns where."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def add(name, folder):
        (refs := tmp_path / "hub" / f"models--{name.replace('/', '--')}" / "refs").mkdir(parents=True)
        (refs / "main").write_text("0" * 40)
        return shutil.copytree(folder, refs.with_name("snapshots") / ("0" * 40))

    return add


def test_cached_models_make_no_request(requests, cache, siglip, tmp_path):
    cache("maker/siglip", siglip)
    (tmp_path / "timm").mkdir()
    save_file(weights := timm.create_model("test_resnet").state_dict(), tmp_path / "timm/model.safetensors")
    cache(timm.get_pretrained_cfg("test_resnet").hf_hub_id, tmp_path / "timm")
    assert torch.equal(
        build_backbone(spec(backbone="test_resnet", size=32)).net.conv1[0].weight, weights["conv1.0.weight"]
    )
    assert build_backbone(spec(backbone="maker/siglip", size=32)).std.flatten().tolist() == [0.5] * 3
    assert torch.equal(TextEncoder("maker/siglip")(["a cat"]), TextEncoder(str(siglip))(["a cat"]))
    assert not requests


@pytest.mark.parametrize("file", ["preprocessor_config.json", "model.safetensors", "config.json"])
def test_a_file_that_cannot_be_fetched_stops_the_backbone(requests, cache, siglip, file):
    (cache("maker/siglip", siglip) / file).unlink()
    with pytest.raises(InputError, match="hf download maker/siglip"):
        build_backbone(spec(backbone="maker/siglip", size=32))
    assert requests


@pytest.mark.parametrize("file", ["tokenizer_config.json", "spiece.model"])
def test_a_text_model_needs_its_own_tokeniser(requests, cache, siglip, file):
    (cache("maker/siglip", siglip) / file).unlink()
    with pytest.raises(InputError, match=r"text_model: .*--text_model siglip"):
        TextEncoder("maker/siglip")


@pytest.fixture
def folder(siglip, tmp_path):
    return shutil.copytree(siglip, tmp_path / "siglip")


@pytest.mark.parametrize("text", [None, "{}", "{", '{"image_mean": [0.5, 0.5, 0.5]}'])
def test_a_folder_that_does_not_state_its_normalisation_is_refused(folder, text):
    file = folder / "preprocessor_config.json"
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        build_backbone(spec(backbone=str(folder), size=32))
    assert build_backbone(spec(backbone=str(folder), size=32, mean=0.25, std=2)).mean.max() == 0.25


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Siglip", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}),
        ("Siglip", {"do_normalize": False}),
        ("Siglip", {"do_rescale": False}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": True}),
    ],
)
def test_pixels_are_normalised_as_the_makers_processor_does(folder, kind, settings):
    (processor := getattr(transformers, f"{kind}ImageProcessor")(do_resize=False, **settings)).save_pretrained(folder)
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    backbone = build_backbone(spec(backbone=str(folder), size=32))
    expected = processor(Image.fromarray(pixels.numpy()), return_tensors="pt").pixel_values
    torch.testing.assert_close((pixels.permute(2, 0, 1) / 255 - backbone.mean) / backbone.std, expected.float())


def test_features_of_another_normalisation_are_stored_apart(folder):
    right = FeatureStore(build_backbone(spec(backbone=str(folder), size=32)), View(size=32))
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (folder / "preprocessor_config.json").write_text(json.dumps(imagenet))
    assert FeatureStore(build_backbone(spec(backbone=str(folder), size=32)), View(size=32)).folder != right.folder


def test_missing_or_damaged_weights_are_not_made_up(folder):
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if "post_layernorm" not in name}, file)
    with pytest.raises(InputError, match=r"lack .*post_layernorm"):
        build_backbone(spec(backbone=str(folder), size=32))
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match="damaged"):
        build_backbone(spec(backbone=str(folder), size=32))


def test_own_weights_need_a_name_that_tells_their_normalisation():
    with pytest.raises(InputError, match="normalise pixels differently"):
        build_backbone(spec(backbone="vit_base_patch16_224", weights="own.safetensors"))


def test_text_is_read_in_lower_case_also_where_the_tokeniser_keeps_it(folder, siglip):
    transformers.SiglipTokenizer(str(siglip / "spiece.model"), do_lower_case=False).save_pretrained(folder)
    keeping, lowering = TextEncoder(str(folder)), TextEncoder(str(siglip))
    assert keeping.tokenise("Red Fox") != keeping.tokenise("red fox")
    assert torch.equal(keeping(["Red Fox"]), lowering(["red fox"]))
    assert FeatureStore(keeping).folder != FeatureStore(lowering).folder  # from texts that were stored with their case
