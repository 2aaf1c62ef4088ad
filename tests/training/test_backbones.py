import dataclasses
import json
import shutil

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

import trainer
from data_shards import open_images
from tests.support import assert_same_state, run, spec, state_of
from trainer.config import Optim
from trainer.engine.optimizer import build_optimizer, learning_rate
from trainer.errors import InputError
from trainer.methods.baselines.source_target import Settings, SourceTarget
from trainer.models import batch_norm
from trainer.models.backbones import build_backbone
from trainer.models.small_maps import SmallMapConv, speed_up_small_maps


@pytest.mark.parametrize("name", ["lenet", "resnet18", "test_vit", "test_efficientnet", "mobilenetv3_small_050"])
def test_backbones_give_their_width_and_list_every_parameter_once(name):
    backbone = build_backbone(spec(backbone=name, size=32, pretrained=False))
    assert backbone(torch.rand(2, 3, 32, 32)).shape == (2, backbone.width)
    listed = [id(parameter) for layer in backbone.layers() for parameter in layer]
    assert sorted(listed) == sorted(map(id, backbone.parameters()))


def test_freezing_batch_norm_keeps_timms_activation_and_the_stored_names():
    backbone = build_backbone(spec(backbone="test_efficientnet", size=32, pretrained=False))
    images, names = torch.rand(2, 3, 32, 32), list(backbone.state_dict())
    expected = backbone.eval()(images)
    batch_norm.apply_policy(backbone, "frozen", torch.device("cpu"))
    torch.testing.assert_close(backbone.train()(images), expected, rtol=1e-6, atol=0)
    assert list(backbone.state_dict()) == names


def test_layer_wise_rates_and_frozen_layers():
    method = SourceTarget(spec(frozen_layers=2), Settings())
    method.model.backbone.pretrained = True
    groups = build_optimizer(method, Optim(layer_decay=0.5, backbone_lr_scale=0.1)).param_groups
    scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    assert [scales.get(layer[0]) for layer in method.model.backbone.layers()] == [None, None, 0.025, 0.05, 0.1]
    assert scales[method.model.head.weight] == 1


def test_schedules():
    assert learning_rate(Optim(lr=1, schedule="inverse"), 15_000, 50_000) == pytest.approx(0.125)
    assert learning_rate(Optim(lr=1), 50, 100) == pytest.approx(0.5)
    assert [learning_rate(Optim(lr=1, schedule="constant", warmup_steps=1), step, 9) for step in range(3)] == [
        0.5,
        1,
        1,
    ]


@pytest.mark.parametrize("name", ["small", "test_vit", "dinov2"])
def test_activation_checkpointing_changes_no_weight(task, tmp_path, request, name):
    backbone = request.getfixturevalue("dinov2") if name == "dinov2" else name
    settings = {"backbone": backbone, "network.pretrained": False, "data.image_size": 32, "steps": 2}
    settings |= {"network.batch_norm": "frozen", "network.frozen_layers": 1, "optim.name": "sgd"}
    run(task, tmp_path / "plain", settings)
    run(task, tmp_path / "recomputed", settings | {"network.activation_checkpointing": True})
    assert_same_state(tmp_path / "plain", tmp_path / "recomputed", 1e-7)


def test_a_transformers_model_starts_from_its_weights_and_opens_without_them(task, dinov2, tmp_path):
    borrowed = shutil.copytree(dinov2, tmp_path / "dinov2")
    metrics = run(task, tmp_path / "run", {"backbone": borrowed, "network.frozen_layers": 2})
    published = build_backbone(dataclasses.replace(spec(), backbone=str(borrowed))).state_dict()
    shutil.rmtree(borrowed)
    state = state_of(tmp_path / "run")
    changed = {name for name, value in published.items() if not torch.equal(value, state[f"model.backbone.{name}"])}
    assert changed and all("layer.1." in name or name.startswith("net.layernorm") for name in changed)
    scores = trainer.load(tmp_path / "run").evaluate(open_images(str(task / "test")))
    assert scores["fidelity_same_class"] == metrics["target"]["fidelity_same_class"]


_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
FAMILIES = {
    "dinov2": (_VIT, lambda outputs: outputs.pooler_output),
    "clip_vision_model": (_VIT, lambda outputs: outputs.pooler_output),
    "siglip_vision_model": (_VIT, lambda outputs: outputs.pooler_output),
    "convnext": ({"hidden_sizes": [8] * 4, "depths": [1] * 4}, lambda outputs: outputs.pooler_output),
    "vit": (_VIT, lambda outputs: outputs.last_hidden_state[:, 0]),  # what its classifier reads
    "vit_mae": (_VIT | {"mask_ratio": 0.75}, lambda outputs: outputs.last_hidden_state[:, 0]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_features_are_those_that_the_familys_makers_use(tmp_path, family):
    sizes, features_of = FAMILIES[family]
    net = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, image_size=32, **sizes)).eval()
    net.save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    net.config.mask_ratio = 0.0
    backbone, images = build_backbone(spec(backbone=str(tmp_path), size=32)).eval(), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(backbone(images), features_of(net((images - backbone.mean) / backbone.std)))


def test_a_model_that_does_not_name_its_pooling_keeps_the_last_hidden_state(task, tmp_path):
    config = transformers.SiglipVisionConfig(image_size=16, **_VIT)
    transformers.SiglipVisionModel(config).save_pretrained(tmp_path / "siglip")
    transformers.SiglipImageProcessor().save_pretrained(tmp_path / "siglip")
    run(task, tmp_path / "run", {"backbone": tmp_path / "siglip", "network.pooling": "hidden_state", "steps": 1})
    image, file = next(task.glob("test/*/*.png")), tmp_path / "run/model/model.json"
    expected, stored = trainer.load(tmp_path / "run").predict(image), json.loads(file.read_text())
    assert stored["spec"]["network"].pop("pooling") == "hidden_state"
    file.write_text(json.dumps(stored | {"version": 1}))
    assert trainer.load(tmp_path / "run").predict(image) == expected


def test_own_timm_weights_are_taken_whole_or_refused(tmp_path):
    net, file = timm.create_model("test_resnet", num_classes=7).eval(), tmp_path / "own.safetensors"
    save_file(net.state_dict(), file)
    backbone = build_backbone(spec(backbone="test_resnet", size=32, weights=str(file))).eval()
    images = torch.rand(2, 3, 32, 32)
    net.reset_classifier(0)
    torch.testing.assert_close(backbone(images), net((images - backbone.mean) / backbone.std))
    save_file({name: value for name, value in net.state_dict().items() if name != "bn1.bias"}, file)
    with pytest.raises(InputError, match=r"lacks bn1\.bias"):
        build_backbone(spec(backbone="test_resnet", size=32, weights=str(file)))


@pytest.mark.parametrize("side", range(1, 10))
def test_small_maps_are_convolved_as_in_float64(side):
    layer = torch.nn.Conv2d(128, 24, 3, padding=1, bias=False)
    speed_up_small_maps(layer)
    maps, upstream = torch.rand(32, 128, side, side, requires_grad=True), torch.randn(32, 24, side, side)
    ours, exact = layer(maps), torch.nn.functional.conv2d(maps.double(), layer.weight.double(), padding=1)
    assert isinstance(layer, SmallMapConv) and ("Convolution" in ours.grad_fn.name()) == (side > 8)
    found, expected = ([y, *torch.autograd.grad(y, (maps, layer.weight), upstream.to(y))] for y in (ours, exact))
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() < 1e-5 * theirs.norm()


def test_a_stored_architecture_cannot_name_code(dinov2):
    stored = build_backbone(plain := spec(size=32, backbone=str(dinov2))).architecture()
    sly = stored | {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "someone--their.Model"}}
    config = build_backbone(dataclasses.replace(plain, architecture=sly)).net.config
    assert config._attn_implementation == "sdpa" and not hasattr(config, "auto_map")
