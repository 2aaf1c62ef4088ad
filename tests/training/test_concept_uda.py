"""concept_uda against a literal, per-concept, float64 reading of paper 1's equations 2 and 4 to 9."""

import copy
import dataclasses
import math

import pytest
import torch

from tests.support import random_batch, run, spec, state_of
from trainer.methods.base import Step
from trainer.methods.concept_uda import ConceptUda, Settings

K, M = 3, 4


def literal_losses(method, source, target):
    model = method.model
    features = model.backbone(torch.cat([source.views["train"], target.views["train"]]))
    n = len(source.labels)
    mixed, probabilities = [], []
    for k in range(K):
        rows = slice(2 * M * k, 2 * M * (k + 1))
        both = features @ model.embed.weight[rows].T + model.embed.bias[rows]
        scorer = 0 if method.settings.shared_scorer else k
        probability = 1 / (1 + torch.exp(-(both @ model.mixer.weight[scorer] + model.mixer.bias[scorer])))
        probabilities.append(probability[:n])
        used = list(probability)
        for i in range(n):
            if source.random[i, k] < method.settings.randint and source.concepts[i, k] >= 0:
                used[i] = source.concepts[i, k].double()
        share = torch.stack(used)[:, None]
        mixed.append(share * both[:, :M] + (1 - share) * both[:, M:])
    v, predicted, truth = torch.cat(mixed, 1), torch.stack(probabilities, 1), source.concepts.double()
    scores = torch.exp(v[:n] @ model.head.weight.T + model.head.bias)
    prediction = -torch.log(scores[range(n), source.labels] / scores.sum(1)).mean()
    concept = -(truth * torch.log(predicted) + (1 - truth) * torch.log(1 - predicted))[truth >= 0].mean()
    is_target = 1 / (1 + torch.exp(-method.discriminator(v)))
    domain = -torch.cat([torch.log(1 - is_target[:n]), torch.log(is_target[n:])]).mean()
    return prediction, concept, domain


def example(seed=0, **settings):
    torch.manual_seed(seed)
    method = ConceptUda(spec(concepts=K), Settings(embedding_size=M, discriminator_width=8, lambda_d=0.3, **settings))
    source, target = random_batch(6, classes=4, concepts=K), random_batch(6)
    source.concepts[1, 2] = -1
    return method.double(), source, target


def in_float32(batch):
    return dataclasses.replace(batch, views={name: view.float() for name, view in batch.views.items()})


@pytest.mark.parametrize("native", [False, True], ids=["float64", "float32"])
@pytest.mark.parametrize(
    ("settings", "cap", "gate"),
    [
        ({"tau": 5.0}, 5.0, 1),
        ({"tau": 0.05}, 0.05, 0),
        ({"tau": 5.0, "randint": 0.5}, 5.0, 1),
        ({"tau": 5.0, "shared_scorer": True}, 5.0, 1),
        ({"tau": 0.05, "alignment": "uncapped"}, math.inf, 1),
    ],
)
def test_losses_and_both_players_gradients(settings, cap, gate, native):
    literal, source, target = example(**settings)
    ours, batches = copy.deepcopy(literal), {"source": source, "target": target}
    if native:
        ours, batches = ours.float(), {name: in_float32(batch) for name, batch in batches.items()}
    losses = ours(batches, Step(0, 1, None))
    losses.total().backward()

    prediction, concept, domain = literal_losses(literal, source, target)
    encoder_loss = prediction + 5 * concept - 0.3 * min(domain, cap)
    expected = [
        *torch.autograd.grad(encoder_loss, list(literal.model.parameters()), retain_graph=True),
        *torch.autograd.grad(domain, list(literal.discriminator.parameters())),
    ]
    tolerance = 2e-5 if native else 1e-10
    assert losses.statistics["gate_open"] == gate
    for name, value in {"class": prediction, "concept": concept, "discriminator": domain}.items():
        assert losses.terms[name].item() == pytest.approx(value.item(), rel=tolerance)
    for (name, parameter), gradient in zip(ours.named_parameters(), expected, strict=True):
        assert (parameter.grad - gradient).norm() <= tolerance * max(gradient.norm(), 0.1), name


def test_uniform_alignment_is_the_gate_at_chance_level():
    gates = set()
    for seed in range(8):
        method, source, target = example(seed, alignment="uniform", tau=0.01)
        losses = method({"source": source, "target": target}, Step(0, 1, None))
        assert losses.statistics["gate_open"] == (losses.terms["discriminator"] < math.log(2))
        gates.add(int(losses.statistics["gate_open"]))
    assert gates == {0, 1}


def test_the_discriminator_alone_takes_its_own_rate(task, tmp_path):
    def first_step(scale):
        settings = {"steps": 1, "optim.name": "sgd", "optim.lr": 0.1, "concept_uda.discriminator_lr_scale": scale}
        run(task, tmp_path / str(scale), settings)
        return state_of(tmp_path / str(scale))

    plain, faster = first_step(1), first_step(3)
    for name in (key.removesuffix("/momentum_buffer") for key in plain if "/" in key):
        # Nesterov's first step is 1.9 gradients long.
        further = 2 * 0.1 * 1.9 * plain[f"{name}/momentum_buffer"] * name.startswith("discriminator.")
        torch.testing.assert_close(faster[name], plain[name] - further, rtol=0, atol=1e-6)
    assert (faster["discriminator.0.weight"] - plain["discriminator.0.weight"]).abs().max() > 1e-3


def test_the_swap_loss_reads_another_images_concepts_and_spares_the_backbone():
    method, source, target = example(lambda_swap=2)
    source.concepts.clamp_(min=0)
    losses = method.eval()({"source": source, "target": target}, Step(0, 1, None))
    positive, negative = method.model.encode(source.views["train"]).split(M, dim=2)
    other = [5, 0, 1, 2, 3, 4]
    logits = method.model.head(torch.where(source.concepts[other, :, None] == 1, positive, negative).flatten(1))
    expected = -logits.log_softmax(1)[range(6), source.labels[other]].mean()
    assert losses.terms["swap"].item() == pytest.approx(expected.item(), rel=1e-10) and losses.weights["swap"] == 2
    losses.terms["swap"].backward()
    assert all(parameter.grad is None for parameter in method.model.backbone.parameters())
