import gc
import pickle
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from torchvision.datasets import ImageFolder

from trainer import ConceptClassifier, InputError

NUMBERS = {"zero": 10, "one": 2, "two": -1, "three": 33}  # as text they sort in another order


@pytest.fixture(scope="module")
def tinted(task, tmp_path_factory):
    """Each class has a tint, so that even a backbone of random weights tells them apart."""
    root = shutil.copytree(task, tmp_path_factory.mktemp("tinted") / "task")
    tints = {"zero": (150, 0, 0), "one": (0, 150, 0), "two": (0, 0, 150), "three": (120, 120, 0)}
    for file in root.rglob("*.png"):
        Image.fromarray(np.uint8(np.asarray(Image.open(file)) // 3 + tints[file.parent.name])).save(file)
    return root


@pytest.fixture(scope="module")
def source(tinted):
    files = sorted((tinted / "source").rglob("*.png"))
    return np.array(list(map(str, files))), np.array([NUMBERS[file.parent.name] for file in files])


@pytest.fixture(scope="module")
def fitted(source, settings, tinted):
    return ConceptClassifier(**settings).fit(*source, X_target=ImageFolder(tinted / "target"))


def test_it_answers_in_the_labels_and_the_order_of_scikit_learn(fitted, source):
    X, y = source
    assert fitted.classes_.tolist() == [-1, 2, 10, 33] and fitted.score(X, y) > 0.8
    assert fitted.predict(X).tolist() == [int(answer.label) for answer in fitted.model_.predict(X)]
    assert fitted.transform(X).shape == (len(X), len(fitted.get_feature_names_out()))
    assert fitted.model_.metrics["data"]["images"] == {"source": 96, "target": 64}
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)


def test_a_data_set_trains_the_model_that_its_folder_does(tinted, settings, capsys):
    held = ConceptClassifier(**settings).fit(ImageFolder(tinted / "source"))
    named = ConceptClassifier(**settings).fit(tinted / "source")
    assert held.classes_.tolist() == named.classes_.tolist() == ["one", "three", "two", "zero"]
    assert not capsys.readouterr().out
    for test in (ImageFolder(tinted / "source"), tinted / "source"):
        assert held.score(test) == pytest.approx(named.score(test), abs=0.05) and held.score(test) > 0.8


def test_cross_validation_and_a_grid_search(source, settings, tinted):
    pixels = np.stack([Image.open(file) for file in (tinted / "target").rglob("*.png")])
    scores = cross_val_score(ConceptClassifier(**settings), *source, cv=2, params={"X_target": pixels})
    assert scores.min() > 0.8
    grid = {"optim__lr": np.array([1e-9, 0.01])}
    fold = [(np.arange(0, 96, 2), np.arange(1, 96, 2))]
    search = GridSearchCV(ConceptClassifier(**settings), grid, cv=fold, refit=False, error_score="raise").fit(*source)
    assert np.ptp(search.cv_results_["mean_test_score"]) > 0 and "optim__lr" in repr(clone(search))


def test_hugging_face_data_sets_train_and_cross_validate(tinted, settings):
    files = sorted((tinted / "source").rglob("*.png"))
    data = datasets.Dataset.from_dict({"image": list(map(str, files)), "label": [file.parent.name for file in files]})
    data = data.cast_column("image", datasets.Image()).class_encode_column("label")
    fitted = ConceptClassifier(**settings).fit(data)
    assert fitted.classes_.tolist() == ["one", "three", "two", "zero"] and fitted.score(data) > 0.8
    fold = [(np.arange(0, 96, 2), np.arange(1, 96, 2))]
    assert cross_val_score(ConceptClassifier(**settings), data["image"], data["label"], cv=fold) > 0.8


def test_concepts_come_from_a_data_frame_and_feed_a_pipeline(source, settings):
    X, y = source
    table = pd.DataFrame({"round": y == 10, "curl": np.where(y == 2, np.nan, y == 33)})
    pipeline = make_pipeline(ConceptClassifier(**settings), LogisticRegression())
    assert pipeline.fit(X, y, conceptclassifier__concepts=table).score(X, y) > 0.8
    assert pipeline[0].get_feature_names_out()[:2].tolist() == ["round", "curl"]
    assert ((pipeline[0].transform(X)[:, 0] > 0.5) == table["round"]).mean() > 0.9


def test_cleanlab_finds_planted_mistakes(source, settings):
    from cleanlab.classification import CleanLearning

    X, y = source[0], np.unique(source[1], return_inverse=True)[1]
    wrong = np.arange(3, 96, 16)
    y[wrong] = (y[wrong] + 1) % 4
    learner = CleanLearning(ConceptClassifier(**settings), cv_n_folds=2, seed=0, find_label_issues_kwargs={"n_jobs": 1})
    quality = learner.fit(X, y).get_label_issues()["label_quality"]
    assert len(set(np.argsort(quality)[:16]) & set(wrong)) >= 4  # by chance, 1
    assert learner.predict(X).shape == (96,)


def test_mapie_gives_sets_that_cover(fitted, tinted):
    from mapie.classification import SplitConformalClassifier

    files = sorted((tinted / "target").rglob("*.png"))
    X, y = np.array(list(map(str, files))), np.array([NUMBERS[file.parent.name] for file in files])
    conformal = SplitConformalClassifier(fitted, confidence_level=0.9).conformalize(X[::2], y[::2])
    sets = conformal.predict_set(X[1::2])[1][..., 0]
    assert sets[np.arange(32), np.searchsorted(fitted.classes_, y[1::2])].mean() > 0.75 and not sets.all()


def test_a_pickle_outlives_the_temporary_run(fitted, source):
    copy = pickle.loads(pickle.dumps(fitted))
    folder, again = copy.model_.folder, pickle.dumps(copy)
    del copy
    gc.collect()
    assert not folder.exists()
    np.testing.assert_array_equal(pickle.loads(again).predict_proba(source[0]), fitted.predict_proba(source[0]))


def test_mistakes_are_named_and_a_kept_run_is_not_replaced(source, settings, tmp_path):
    X, y = source
    for arguments, cause in (
        ((X, y[1:]), "96 images and 95 labels"),
        ((X,), "needs a class"),
        ((np.zeros((96, 64)), y), "Reshape"),
        ((X, y, None, np.full((96, 2), -1)), "1, 0 or NaN"),
    ):
        with pytest.raises(InputError, match=cause):
            ConceptClassifier(**settings).fit(*arguments)
    with pytest.raises(InputError, match="Did you mean steps"):
        ConceptClassifier(stpes=3).fit(X, y)
    kept = ConceptClassifier(**settings, run_dir=tmp_path / "run").fit(X, y)
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    with pytest.raises(InputError, match="run_dir"):
        kept.fit(X[::2], y[::2])
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == weights
