"""Both papers as one would first write them in plain PyTorch, to compare speed with.

It is meant to be fair: the same networks, sizes and views as ours, torch's defaults, and no needless work.
"""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from data_shards import View
from data_shards.loaders.workers import default_workers
from trainer.config import Config
from trainer.models.decoder import Decoder
from trainer.models.discriminator import discriminator
from trainer.models.heads import cosine_neck, perceptron


def transform(view: View) -> v2.Compose:
    """The steps that the papers' recipes use."""
    side = round(view.size / view.crop_fraction)
    crop = v2.RandomCrop(view.size) if view.random_crop else v2.CenterCrop(view.size)
    steps = [v2.Resize((side, side) if view.squash else side), crop]
    if view.scale:
        steps = [v2.RandomResizedCrop(view.size, view.scale)]
    if view.flip:
        steps.append(v2.RandomHorizontalFlip(view.flip))
    if view.jitter:
        jitter = v2.ColorJitter(view.brightness, view.contrast, view.saturation, view.hue or None)
        steps.append(v2.RandomApply([jitter], view.jitter))
    if view.greyscale:
        steps.append(v2.RandomGrayscale(view.greyscale))
    if view.blur:
        steps.append(v2.RandomApply([v2.GaussianBlur(2 * view.blur_radius + 1, view.blur_sigma)], view.blur))
    normalise = v2.Normalize([0.5] * 3, [0.5] * 3)
    return v2.Compose([*steps, v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), normalise])


def endless(images: Any, batch_size: int, device: torch.device) -> Iterator[Any]:
    """Two of these share the worker processes that our loader gets."""
    pinned = device.type == "cuda"
    workers = default_workers(device) // 2 if pinned else 0
    sampler = torch.utils.data.RandomSampler(images, num_samples=10**9)
    forked: dict[str, Any] = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    return iter(DataLoader(images, batch_size, sampler=sampler, pin_memory=pinned, **forked))


def new_backbone(config: Config) -> Any:
    return timm.create_model(config.backbone, num_classes=0)


class ConceptUda(nn.Module):
    """Two layers for each concept; the discriminator and the rest are updated in turns."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        self.settings, self.device, size = config.options, device, config.options["embedding_size"]
        view = transform(config.views.train.at(int(config.data.image_size)))
        source, target = (ImageFolder(str(folder), view) for folder in (config.data.source, config.data.target))
        self.batches = zip(*(endless(images, config.batch_size, device) for images in (source, target)), strict=True)
        _, *lines = csv.reader(Path(str(config.data.concepts)).read_text().splitlines())
        self.table = torch.tensor([list(map(float, line[1:])) for line in sorted(lines)], device=device)
        concepts, self.backbone = self.table.shape[1], new_backbone(config)
        self.embedders = nn.ModuleList(nn.Linear(self.backbone.num_features, 2 * size) for _ in range(concepts))
        self.scorers = nn.ModuleList(nn.Linear(2 * size, 1) for _ in range(concepts))
        self.head = nn.Linear(concepts * size, len(source.classes))
        self.to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), 1e-4, weight_decay=config.optim.weight_decay)
        self.critic = discriminator(concepts * size, self.settings["discriminator_width"]).to(device)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), weight_decay=config.optim.weight_decay)

    def step(self) -> list[float]:
        (source, labels), (target, _) = next(self.batches)
        labels, rows = labels.to(self.device), len(labels)
        features = self.backbone(torch.cat([source, target]).to(self.device))
        mixtures, scores = [], []
        for embedder, scorer in zip(self.embedders, self.scorers, strict=True):
            both = embedder(features)
            scores.append(scorer(both))
            (positive, negative), probability = both.chunk(2, 1), scores[-1].sigmoid()
            mixtures.append(probability * positive + (1 - probability) * negative)
        embedding, domains = torch.cat(mixtures, 1), (torch.arange(2 * rows, device=self.device) >= rows).float()

        self.critic_optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(self.critic(embedding.detach()), domains).backward()
        self.critic_optimizer.step()

        logits = self.head(embedding[:rows])
        classes = F.cross_entropy(logits, labels)
        concepts = F.binary_cross_entropy_with_logits(torch.cat(scores, 1)[:rows], self.table[labels])
        domain = F.binary_cross_entropy_with_logits(self.critic(embedding), domains).clamp(max=self.settings["tau"])
        self.optimizer.zero_grad()
        (classes + self.settings["lambda_c"] * concepts - self.settings["lambda_d"] * domain).backward()
        self.optimizer.step()
        return [value.item() for value in (classes, concepts, domain, (logits.argmax(1) == labels).float().mean())]


class Rce(nn.Module):
    """A pass for each domain and view, and every prototype refreshed after each step, from anchors kept in memory."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        self.settings, self.device, size = config.options, device, int(config.data.image_size)
        weak, strong, plain = (transform(getattr(config.views, name).at(size)) for name in ("train", "strong", "eval"))
        folders = str(config.data.source), str(config.data.target)
        sets = [ImageFolder(folder, lambda image: (weak(image), strong(image), strong(image))) for folder in folders]
        self.batches = zip(*(endless(images, config.batch_size, device) for images in sets), strict=True)
        classes, width = len(sets[0].classes), self.settings["head_width"]
        anchors = []
        for folder, count in zip(
            folders, (self.settings["source_anchors"], self.settings["target_anchors"]), strict=True
        ):
            images = ImageFolder(folder, plain)
            by_class = itertools.groupby(range(len(images)), images.targets.__getitem__)
            chosen = Subset(images, [row for _, rows in by_class for row in list(rows)[:count]])
            anchors.append(next(iter(DataLoader(chosen, len(chosen))))[0].unflatten(0, (classes, count)))
        self.anchors, self.prototypes = torch.cat(anchors, 1).to(device), torch.zeros(classes, classes, device=device)
        first, second = new_backbone(config), new_backbone(config)
        self.concepts = nn.Sequential(first, nn.Linear(first.num_features, classes), nn.BatchNorm1d(classes))
        self.relevance = nn.Sequential(second, nn.Linear(second.num_features, classes))
        self.aggregator = nn.Sequential(cosine_neck(classes, width), nn.Linear(width, classes, bias=False))
        self.selector, self.decoder = perceptron(classes, width, width, classes), Decoder(classes, size)
        self.to(device)
        self.optimizer = torch.optim.SGD(self.parameters(), 1e-3, 0.9, weight_decay=5e-4, nesterov=True)

    def losses(self, views: list[Tensor], labels: Tensor) -> Tensor:
        settings, labels = self.settings, labels.to(self.device)
        weak, first, second = (view.to(self.device) for view in views)
        concepts = self.concepts(weak)
        logits = settings["omega_1"] * self.aggregator(concepts * self.relevance(weak))
        logits = logits + settings["omega_2"] * self.selector(concepts)
        pairs = F.normalize(torch.cat([self.concepts(first), self.concepts(second)]))
        similarities = (pairs @ pairs.T / settings["temperature"]).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(pairs), device=self.device).roll(len(labels))
        units, classmates = F.normalize(concepts), (labels[:, None] == labels).triu(1)
        fidelity = ((1 - units @ units.T) * classmates).sum() / classmates.sum().clamp(min=1)
        terms = [
            F.cross_entropy(logits, labels),
            F.mse_loss(self.decoder(concepts), weak / 2 + 0.5),
            settings["sparsity"] * concepts.abs().sum(1).mean(),
            settings["beta"] * F.cross_entropy(similarities, partners),
            settings["beta"] * settings["lambda_grounding"] * F.mse_loss(concepts, self.prototypes[labels]),
            settings["beta"] * settings["lambda_fidelity"] * fidelity,
        ]
        return torch.stack(terms)

    def step(self) -> list[float]:
        source, target = next(self.batches)
        terms = (self.losses(*source) + self.losses(*target)) / 2
        self.optimizer.zero_grad()
        terms.sum().backward()
        self.optimizer.step()
        with torch.no_grad():
            self.concepts.eval()
            chunks = self.anchors.flatten(0, 1).split(256 if self.device.type == "cuda" else 48)
            concepts = torch.cat([self.concepts(chunk) for chunk in chunks])
            self.prototypes = concepts.unflatten(0, self.anchors.shape[:2]).mean(1)
            self.concepts.train()
        return terms.tolist()


IMPLEMENTATIONS: dict[str, type[ConceptUda | Rce]] = {"concept_uda": ConceptUda, "rce": Rce}
