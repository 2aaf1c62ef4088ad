"""Every comparison method as a user meets it, and the engine's several updates a step."""

import contextlib
import copy
import dataclasses
import json
import shutil
import string

import pytest
import torch

import trainer
from benchmarks.speed.workload import make_trainer
from data_shards import open_images
from tests.small_baselines import BASELINES, UNDER_ZERO
from tests.support import CLASSES, TEST_IMAGES, assert_same_state, checkpoints_of, flags, run, spec
from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.methods import method_files
from trainer.models.backbones import build_backbone
from trainer.models.clip import concept_vectors
from trainer.plumbing.files import remove

WITH_REPORT = (
    "dann_concepts",
    "conda",
)  # concepts beside the class, and some that are labelled among some that are not


def trainer_of(task, settings):
    pairs = (flag.removeprefix("--").split("=", 1) for flag in flags(task, "unused", settings))
    return make_trainer("common/own_data", dict(pairs), torch.device("cpu"))


def test_no_method_is_left_out_of_these_tests():
    assert set(method_files()) - set(BASELINES) == {
        "adapt",
        "concept_uda",
        "rce",
        "unified",
        "source_target",
        "zero_shot",
    }


@pytest.mark.parametrize("name", list(BASELINES))
def test_it_resumes_exactly_predicts_and_explains(task, tmp_path, name):
    # With Adam, batch statistics and dropout, as in a real run.
    settings = {key: value for key, value in BASELINES[name].items() if not key.endswith("dropout")}
    settings |= {"steps": 4, "checkpoint_every": 3}
    metrics = run(task, tmp_path / "whole", settings)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    remove(checkpoints_of(tmp_path / "resumed")[-1])
    assert run(task, tmp_path / "resumed", settings)["resumed_from_step"] == 3
    assert_same_state(tmp_path / "resumed", tmp_path / "whole")

    model, files = trainer.load(tmp_path / "whole"), sorted((task / "test").rglob("*.png"))
    right = sum(answer.label == file.parent.name for answer, file in zip(model.predict(files), files, strict=True))
    assert right / TEST_IMAGES == metrics["target"]["accuracy"]
    if model.model.class_reads_concepts:
        explanation = model.explain(files[0])
        assert sum(explanation.contributions.values()) + explanation.bias == pytest.approx(explanation.logit, abs=1e-3)
        answers = [model.intervene(files[0], dict.fromkeys(model.concept_names, value)) for value in (0, 1)]
        assert answers[0].probabilities != answers[1].probabilities
    if name in WITH_REPORT:
        model.report(tmp_path / "report.html")
        assert model.concept_names[0] in (tmp_path / "report.html").read_text()


def test_discovered_concepts_are_never_corrected_with_the_datas_labels(task, tmp_path):
    settings = {"method": "senn", "senn.concepts": 2, "steps": 1}
    run(task, tmp_path, settings | {"backbone": "test_vit", "network.pretrained": False})  # its attention is fused
    model = trainer.load(tmp_path)
    with pytest.raises(InputError, match="need a model with labelled concepts"):
        model.intervention_curves(open_images(str(task / "test"), concepts=task / "concepts.csv"))
    model.report(tmp_path / "report.html")
    assert "concept_1" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", [name for name in BASELINES if name not in UNDER_ZERO])
def test_what_cannot_run_under_zero_is_refused_with_its_reason(task, tmp_path, capsys, monkeypatch, name):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert main(["train", *flags(task, tmp_path, BASELINES[name])]) == 2
    assert f"{BASELINES[name]['method']} cannot run under ZeRO: it " in capsys.readouterr().err


@pytest.mark.parametrize("name", [*BASELINES, "unified"])
def test_every_loss_stays_on_its_device_in_bfloat16(task, monkeypatch, name):
    """Meta tensors have no values and mix with no CPU tensor, which stands in for a GPU's rules."""
    work = trainer_of(task, BASELINES.get(name, {"method": name}) | {"precision": "bf16", "steps": 4})
    for _ in range(4):
        work.step()
    assert all(parameter.isfinite().all() for parameter in work.stepper.method.parameters())
    method, step = copy.deepcopy(work.stepper.method).to("meta"), work.feed.step(3, None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it has no meta form
    batches = {}
    for stream, batch in next(work.batches).items():
        moved = {key: value.to("meta") for key, value in vars(batch).items() if torch.is_tensor(value)}
        batches[stream] = dataclasses.replace(batch, views={k: v.to("meta") for k, v in batch.views.items()}, **moved)
    for losses in [update.losses for update in method.updates(step) or ()] or [method]:
        assert losses(batches, step).total().is_meta


@pytest.mark.parametrize("name", ["mcd", "gradient_harmonization"])
def test_the_engine_takes_the_updates_that_a_plain_loop_would(task, name):
    settings = {"optim.name": "sgd", "optim.lr": 0.05, "optim.schedule": "constant", "steps": 3}
    work = trainer_of(task, BASELINES[name] | settings)
    method, batches = copy.deepcopy(work.stepper.method), work.feed.batches(0)
    optimizer = torch.optim.SGD(method.parameters(), 0.05, 0.9, weight_decay=1e-5, nesterov=True)
    for index in range(3):
        work.step()
        batch, step = next(batches), work.feed.step(index, method)
        for update in method.updates(step):
            losses, trains = update.losses(batch, step), list(update.trains)
            total = losses.total()
            if update.apart:
                terms, gradients = (losses.terms[update.apart], losses.terms["class"]), []
                for term in terms:
                    found = torch.autograd.grad(term, trains, retain_graph=True, allow_unused=True)
                    gradients.append({p: g for p, g in zip(trains, found, strict=True) if g is not None})
                total = sum(weight * term for weight, term in zip(update.weigh(*gradients), terms, strict=True))
            optimizer.zero_grad()
            total.backward(inputs=trains)
            optimizer.step()
    torch.testing.assert_close(work.stepper.method.state_dict(), method.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def clip_folder(tmp_path_factory):
    """A CLIP of the real class with random weights, and a tokeniser that spells."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("clip")
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    tokens = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    (folder / "vocab.json").write_text(json.dumps(tokens))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    transformers.CLIPTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 16, "patch_size": 4})
    clip = transformers.CLIPModel(config)
    torch.nn.init.normal_(clip.vision_model.post_layernorm.weight)
    clip.save_pretrained(folder)
    transformers.CLIPImageProcessor().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("pooling", ["published", "hidden_state"])
def test_zero_shot_gives_clips_own_logits_without_the_clip_folder(task, tmp_path, clip_folder, pooling):
    from transformers import AutoTokenizer, CLIPModel

    moved = shutil.copytree(clip_folder, tmp_path / "clip")
    settings = {"method": "zero_shot", "backbone": moved, "steps": 1, "network.mean": 0, "network.std": 1}
    settings |= {"data.target": "null", "network.pooling": pooling}
    assert run(task, tmp_path / "run", settings)["target"]["n"] == TEST_IMAGES
    shutil.rmtree(moved)
    model, pixels = trainer.load(tmp_path / "run"), torch.rand(3, 3, 16, 16)
    assert set(model.class_names) == set(CLASSES)
    texts = [f"an image of {name}" for name in model.class_names]
    tokens = AutoTokenizer.from_pretrained(clip_folder)(texts, padding=True, return_tensors="pt")
    expected = CLIPModel.from_pretrained(clip_folder)(**tokens, pixel_values=pixels).logits_per_image
    assert expected.std(1).min() > 1e-3
    torch.testing.assert_close(model.model(pixels).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_text_concepts_score_as_clips_own_embeddings_do(clip_folder):
    from transformers import AutoTokenizer, CLIPModel

    described, pixels = spec(backbone=str(clip_folder), mean=0, std=1), torch.rand(6, 3, 16, 16)
    described = dataclasses.replace(described, concept_names=("round", "coat::long"))
    backbone, clip = build_backbone(described).eval(), CLIPModel.from_pretrained(clip_folder)
    tokens = AutoTokenizer.from_pretrained(clip_folder)(["a round", "a long coat"], padding=True, return_tensors="pt")
    whole = clip(**tokens, pixel_values=pixels)
    expected = clip.visual_projection(clip.vision_model(pixels).pooler_output) @ whole.text_embeds.T
    scores = backbone(pixels) @ concept_vectors(backbone, described, "a {}").T
    torch.testing.assert_close(scores / scores.norm(dim=0), expected / expected.norm(dim=0))


def test_conda_takes_the_surer_of_clips_and_the_probes_labels(task, clip_folder):
    work = trainer_of(task, BASELINES["conda"] | {"backbone": clip_folder, "conda.prompt": "a {}", "steps": 4})
    for _ in range(4):
        work.step()
    method, pixels = work.stepper.method, torch.rand(5, 3, 16, 16)
    with torch.no_grad():
        method.probe.weight.zero_()
        method.probe.bias.zero_()
        features, labels = method.features_and_pseudo_labels(pixels)
        assert torch.equal(labels, method.zero_shot(features).argmax(1))
        other = (labels[0] + 1) % len(CLASSES)
        method.probe.bias[other] = 50
        assert (method.features_and_pseudo_labels(pixels)[1] == other).all()
