"""The class names as a teacher, with a text model whose answers are known."""

import pytest

from benchmarks.scale.adapt_scale import made_up
from data_shards import ImageSet, open_images
from tests.adapting.test_words import Knowing
from tests.support import flags
from trainer.adaptation.class_names import read_class_names
from trainer.commands.cli import main


def test_they_teach_only_once_they_are_proved(task):
    sets = source, target = open_images(task / "source"), open_images(task / "target")
    names, unlabelled = source.class_names, target.without_labels()
    right = read_class_names(names, source, unlabelled, Knowing(sets, {n: [k] for k, n in enumerate(names)}), "auto")
    assert right.teacher(unlabelled).probabilities.argmax(1).tolist() == target.labels.tolist()
    confused = Knowing(sets, {name: [(k + 1) % 4] for k, name in enumerate(names)})
    assert read_class_names(names, source, unlabelled, confused, "auto").teacher is None
    assert confused.seen == 32  # hopeless names are dropped early
    forced = read_class_names(names, source, unlabelled, confused, "always")  # the source shows what each name means
    assert forced.teacher(unlabelled).probabilities.argmax(1).tolist() == target.labels.tolist()
    assert "unlike" in read_class_names(names, source, unlabelled, None, "auto", lambda: True).facts["said"]
    assert "do not describe" in read_class_names(["n1", "n2", "n3"], source, unlabelled, None, "auto").facts["said"]


def test_their_trial_does_not_depend_on_the_order_of_the_domains():
    class Recording(Knowing):
        def read_ahead(self, images):
            self.images(images)

        def images(self, images):
            asked.append(images.content_ids.tolist())
            return super().images(images)

    sets, asked = [made_up(0, 900, 4), made_up(900, 300, 4)], []
    for order in (sets, sets[::-1]):
        read_class_names(["ant", "bee", "cat", "dog"], ImageSet.joined(order), sets[0], Recording(sets, {}), "auto")
    assert asked[0] == asked[1] and set(asked[0]) & set(sets[1].content_ids.tolist())


@pytest.mark.parametrize("policy", ["auto", "always"])
def test_a_missing_text_model_stops_the_run(task, tmp_path, capsys, policy):
    settings = {"method": "adapt", "text_model": tmp_path, "adapt.class_names": policy, "data.concepts": "null"}
    assert main(["train", *flags(task, tmp_path / "run", settings)]) == 2
    assert "--adapt.class_names never does without it" in capsys.readouterr().err
