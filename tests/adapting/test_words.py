"""Phrases and class names as teachers, and names for discovered concepts."""

import csv
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import trainer
from data_shards import open_images
from tests.support import AWKWARD_CONCEPT, assert_same_state, checkpoints_of, metrics_of, run
from trainer.adaptation.class_names import are_words, spoken
from trainer.adaptation.groups import find_groups
from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.words.concepts import label_with_words
from trainer.words.naming import best_phrases
from trainer.words.reader import Reader

PHRASES = ["Round", 'has a "loop", or two', AWKWARD_CONCEPT]


class Knowing:
    """A text model that sees each image's class, and takes a phrase to mean the classes that `meanings` gives it."""

    name, seconds, scale = "knowing", 0.0, 30.0

    def __init__(self, sets, meanings):
        self.labels = {key: label for one in sets for key, label in zip(one.content_ids, one.labels, strict=True)}
        self.meanings, self.seen = meanings, 0

    def problem(self):
        return None

    def read_ahead(self, images):
        self.images(images)

    def images(self, images):
        self.seen += len(images)
        noise = torch.randn(len(images), 5, generator=torch.Generator().manual_seed(0))
        return F.normalize(torch.eye(5)[[self.labels[key] for key in images.content_ids]] + 0.05 * noise, dim=1)

    def texts(self, phrases, templates):
        rows = [torch.eye(5)[self.meanings.get(phrase, [4])].sum(0) for phrase in phrases]
        return F.normalize(torch.stack(rows), dim=1)[:, None]


@pytest.fixture(scope="module")
def sets(task):
    return open_images(task / "source"), open_images(task / "target")


@pytest.fixture(scope="module")
def settings(dinov2, siglip, tmp_path_factory):
    words = tmp_path_factory.mktemp("words") / "words.txt"
    words.write_text("# mine\r\n" + "\r\n\r\n".join(PHRASES), encoding="utf-8-sig")
    small = {"method": "adapt", "backbone": dinov2, "data.image_size": 32, "precision": "fp32", "steps": 30}
    return small | {"text_model": siglip, "data.concept_words": words, "network.instance_norm": True}


def test_the_reader_gives_siglips_own_cosines(siglip, sets, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path))  # other tests store these images' features too
    images, texts = sets[0].subset([0, 1, 2]), ["a ring", "two lines that cross"]
    reader = Reader(str(siglip))
    reader.how = type(reader.how)(torch.device("cpu"), "fp32")
    pixels = torch.cat([_pixels(images, row) for row in range(3)])
    tokens = transformers.AutoTokenizer.from_pretrained(siglip)(texts, padding="max_length", return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(siglip)(tokens["input_ids"], pixels * 2 - 1)
    for _ in range(2):  # computed, and then stored
        ours = reader.images(images) @ reader.texts(texts, ["{}"])[:, 0].T
        torch.testing.assert_close(ours, (theirs.image_embeds @ theirs.text_embeds.T).detach(), atol=2e-3, rtol=0)
    assert reader.computed == 3


def _pixels(images, row):
    from data_shards import View, eval_pixels

    return eval_pixels([images.image(row)], View(size=32, squash=True))


def test_phrases_label_their_classes_the_table_wins_and_bad_phrases_are_named(sets):
    meanings = {"first two": [0, 1], "last": [3], "the same two": [0, 1], "nowhere": [4]}
    source = sets[0].aligned_to(sets[0].class_names, list(meanings))
    table = np.array(source.concepts)
    table[np.flatnonzero(source.labels == 0)[0], 0] = 0
    source = type(source)(
        source.packs, source.pack_rows, source.labels, table, source.class_names, *[tuple(meanings)] * 2
    )
    labelled, warnings = label_with_words(source, list(meanings), Knowing(sets, meanings))
    for k, phrase in enumerate(["first two", "last"]):
        expected = np.where(table[:, k] >= 0, table[:, k], np.isin(source.labels, meanings[phrase]))
        np.testing.assert_allclose(labelled.concepts[:, k], expected, atol=0.02)
    assert labelled.concepts[table == 0] == 0
    assert len(warnings) == 2
    assert "'the same two' repeats 'first two'" in warnings[0] and "'nowhere' separates nothing" in warnings[1]


@pytest.mark.parametrize("method", ["adapt", "unified", "cbm"])
def test_a_run_with_words_predicts_without_the_text_model(task, settings, siglip, tmp_path, method):
    model = shutil.copytree(siglip, tmp_path / "siglip")
    own = {"method": method, "text_model": model} | ({} if method == "adapt" else {"backbone": "small", "steps": 2})
    assert run(task, tmp_path / "run", settings | own)["words"]["text_model"] == str(model)
    shutil.rmtree(model)
    assert main(["predict", str(tmp_path / "run"), str(task / "test"), f"--out={tmp_path / 'out.csv'}"]) == 0
    header = next(csv.reader((tmp_path / "out.csv").open(encoding="utf-8")))
    assert header[3:8] == ["Round", "straight", "curl", PHRASES[1], f"'{AWKWARD_CONCEPT}"]
    if method == "adapt":
        assert main(["report", str(tmp_path / "run"), f"--out={tmp_path / 'report.html'}"]) == 0
        page = (tmp_path / "report.html").read_text()
        assert "model-labelled" in page and AWKWARD_CONCEPT not in page and "輪" in page


def test_a_run_with_words_resumes_exactly_and_only_with_its_phrases(task, settings, tmp_path):
    own = settings | {"data.concepts": "null", "checkpoint_every": 20, "adapt.class_names": "always"}
    assert run(task, tmp_path / "whole", own)["adaptation"]["class_names"]["used"]
    copy = shutil.copytree(tmp_path / "whole", tmp_path / "copy")
    shutil.rmtree(checkpoints_of(copy)[-1])
    assert run(task, copy, own)["resumed_from_step"] == 20
    assert_same_state(copy, tmp_path / "whole")
    (tmp_path / "other.txt").write_text("is square\n")
    with pytest.raises(InputError, match="other data"):
        run(task, copy, own | {"data.concept_words": tmp_path / "other.txt"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n# only this\n", "holds no phrase"),
        ("has wheels\nis red\nHas  Wheels\n", "line 3: 'Has  Wheels' repeats line 1"),
        ("is red\n---\n", "line 2: '---' holds no word"),
        ("".join(f"phrase {n}\n" for n in range(1001)), "over the limit of 1,000 phrases"),
        ("x" * 2**21, "over the limit"),
        ("is red\n" + "very " * 40 + "long", "line 2: 'very very .* is too long"),
    ],
    ids=range(6),
)
def test_a_bad_word_file_is_refused_before_any_work(task, settings, tmp_path, text, message):
    (tmp_path / "words.txt").write_text(text)
    with pytest.raises(InputError, match=f"data.concept_words: .*{message}"):
        run(task, tmp_path / "run", settings | {"data.concept_words": tmp_path / "words.txt"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["n0123", "n0456"], False),
        (["defect_a", "defect_b", "defect_c"], False),
        (["class 1", "class 2"], False),
        (["0", "1", "2"], False),
        (["001.Black_Tern", "002.Least_Tern"], True),
        (["ox", "TV"], True),
        (["猫", "犬"], True),
    ],
)
def test_which_names_are_words(names, expected):
    assert are_words(names) == expected


def test_names_are_spoken_without_their_numbers():
    assert list(map(spoken, ["001.Black_Tern", "n02084071-dog", "3d printer"])) == ["Black Tern", "dog", "3d printer"]


@given(st.integers(2, 40), st.integers(0, 100))
def test_groups_part_all_classes_and_each_is_needed_and_distinct(classes, seed):
    means = torch.randn(classes, 12, generator=torch.Generator().manual_seed(seed))
    groups = find_groups(means, torch.empty(classes, 0), torch.arange(classes), most=classes + 1)
    codes = [len(F.pad(groups[:, :end], (0, 0, 0, 1)).unique(dim=0)) for end in range(1, groups.shape[1] + 1)]
    assert codes[-1] == classes + 1 and (np.diff(codes) > 0).all()
    assert np.tril(np.atleast_2d(np.corrcoef(groups.T)), -1).max() <= 0.7501


def test_groups_hold_similar_classes_and_add_nothing_to_a_table_that_parts_them():
    means = torch.eye(4).repeat_interleave(3, 0) + 0.05 * torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    first = find_groups(means, torch.empty(12, 0), torch.arange(12), most=24)[:, 0].view(4, 3)
    assert first.sum() == first.sum(1).max() == 3
    assert find_groups(means, torch.eye(12), torch.arange(12), most=24).shape == (12, 0)


def test_many_classes_get_free_concepts_and_few_beside_many_words():
    means, vague = torch.randn(200, 64, generator=torch.Generator().manual_seed(0)), torch.full((200, 16), 0.5)
    assert find_groups(means, vague, torch.arange(200), most=48).tolist() == [[-1] * 10] * 200
    assert find_groups(means, vague[:, :0], torch.arange(200), most=48).tolist() == [[-1] * 48] * 200


def test_each_concept_is_offered_the_phrase_that_finds_it(sets):
    meanings = {"nowhere": [4], "third": [2], "first two": [0, 1], "first": [0]}
    labels, reader = sets[0].labels, Knowing(sets, meanings)
    present = np.column_stack([labels < 2, labels == 2, labels < 0])
    present[np.flatnonzero(labels == 3)[:5], 1] = True
    images = reader.images(sets[0])
    found = best_phrases(present, images, list(meanings), reader)
    texts = reader.texts(list(meanings), ["{}"])[:, 0]
    area = roc_auc_score(present[:, 1], images @ (texts[1] - texts.mean(0)))
    assert found == {0: ("first two", 1.0), 1: ("third", pytest.approx(area))} and area < 1


def test_suggestions_become_names_only_when_accepted(task, settings, siglip, tmp_path, capsys):
    own = {"data.concept_words": "null", "data.concepts": "null", "adapt.class_names": "never", "steps": 100}
    run(task, tmp_path, settings | own)
    assert "words" not in metrics_of(tmp_path) and not trainer.load(tmp_path).suggested_names
    vocabulary = [f"{letter} shape" for letter in "abcdefghijklmnop"]
    (tmp_path / "mine.txt").write_text("\n".join(vocabulary))
    assert main(["name", str(tmp_path), f"--vocabulary={tmp_path / 'mine.txt'}", f"--text_model={siglip}"]) == 0
    model = trainer.load(tmp_path)
    (first, offer), *others = model.suggested_names.items()
    assert offer.name in vocabulary and f"{first}: {offer.name}?  (suggested; fit" in capsys.readouterr().out
    assert first in model.concept_names and others
    assert main(["name", str(tmp_path), "--accept", first]) == 0
    assert [name for name in trainer.load(tmp_path).concept_names if name in vocabulary] == [offer.name]
    assert main(["name", str(tmp_path), "--accept"]) == 0
    assert sum(name in vocabulary for name in trainer.load(tmp_path).concept_names) == 1 + len(others)
    assert main(["name", str(tmp_path), "--accept", "concept_99"]) == 2
