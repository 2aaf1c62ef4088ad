"""The labeller on small real tasks, at half the usual image size. It fails when the labels get worse.

Each floor lies three points under what was measured; the teacher's, whose training magnifies rounding, nine.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from benchmarks.suite import measure
from benchmarks.suite_tasks import FOLDERS, Draw
from data_shards import View, open_images
from trainer.adaptation.kinds import some_of_each
from trainer.adaptation.labelled import read_labelled
from trainer.adaptation.space import Space
from trainer.adaptation.statistics import mean_class_accuracy
from trainer.adaptation.target_labels import label_target
from trainer.config import Network
from trainer.features.table import FeaturePass, FeatureTable
from trainer.models.backbones import build_backbone
from trainer.models.spec import ModelSpec

SIDE = 112
IMAGES_A_CLASS = {"photo": 12, "cartoon": 28, "aerial": 16, "sentinel": 24, "neu": 20, "xsdd": 25}


def some(root, name, count):
    images = open_images(root / FOLDERS[name])
    return images.subset(some_of_each(images.labels, images.content_ids, 0, count))


@pytest.fixture(scope="module")
def domain(real_data):
    network = Network(pooling="published", inner_features=True)
    backbone = build_backbone(ModelSpec("facebook/dinov2-small", SIDE, (), (), (), network, frozen=True))

    @functools.cache
    def of(name):
        images, how = some(real_data, name, IMAGES_A_CLASS[name]), FeaturePass(torch.device("cpu"), "fp32", workers=0)
        return images, FeatureTable(backbone, View(SIDE, squash=True), [images], how)

    return of


@pytest.mark.parametrize(
    ("source", "target", "classes", "shots", "floor"),
    [
        ("photo", "cartoon", range(7), 0, 71),
        ("photo", "cartoon", (1, 3, 5), 0, 78),
        ("aerial", "sentinel", range(5), 0, 78),
        ("neu", "xsdd", range(3), 5, 90),
    ],
    ids=["photos", "absent classes", "satellites", "five labels"],
)
def test_labels_from_frozen_features(domain, source, target, classes, shots, floor):
    (ours, our_table), (theirs, their_table) = domain(source), domain(target)
    theirs = theirs.subset([label in classes for label in theirs.labels])
    given = some_of_each(theirs.labels, theirs.content_ids, 0, shots)
    new = theirs.subset([row for row in range(len(theirs)) if row not in given])

    def features(images):
        return (our_table if images.packs == ours.packs else their_table).of(images)

    labelled = read_labelled(
        {"source": ours} | ({"labelled": theirs.subset(given)} if shots else {}), features, [384] * 4
    )
    space = Space(labelled.source, labelled.source_kinds, labelled.widths)
    found = labelled.kinds.classes[label_target(labelled, space, new.without_labels(), features).kinds]
    known, unseen = (F.normalize(features(images)[:, :384], dim=1) for images in (ours, new))
    probe = LogisticRegression(C=30, max_iter=500).fit(known, ours.labels).predict(unseen)
    accuracy, plain = (100 * mean_class_accuracy(torch.tensor(own), torch.tensor(new.labels)) for own in (found, probe))
    assert space.is_far == (source != "photo")
    assert accuracy >= max(floor, plain), (accuracy, plain)


def test_a_tuned_teacher_lifts_blood_cells(real_data):
    source, target = some(real_data, "barcelona", 20), some(real_data, "cellavision", 12)
    settings = {"data.root": str(real_data), "data.image_size": SIDE, "precision": "fp32", "adapt.class_names": "never"}
    row = measure(Draw(source, target, target), settings | {"adapt.teacher_steps": 40}, labels_only=True)
    assert row["teachers"] == "probe tuned" and row["labelling_by_class"] >= max(60, row["probe_by_class"]), row
