"""A classifier with scikit-learn's conventions, for cross-validation, cleanlab, MAPIE and the like."""

import contextlib
import io
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from data_shards import Conversion, DataError, ImageSet, Layout
from data_shards.errors import OtherSetError
from data_shards.holding import pack_held
from data_shards.loose import find_pictures
from data_shards.sources.in_memory import each_image, own_labels
from data_shards.sources.listing import Concepts
from trainer.commands.in_python import IMAGE_SETTINGS, plain, train_in_this_process
from trainer.commands.notices import LOGGERS
from trainer.config import Data
from trainer.errors import InputError
from trainer.explain.predictor import Predictor
from trainer.recipes.checking import build_config, flatten


class ConceptClassifier(ClassifierMixin, BaseEstimator):
    """Learns from labelled images, adapts to unlabelled ones of another domain, and answers through concepts.

    The keywords are the settings of `trainer.train`. Write a group as `optim={"lr": 0.01}` or `optim__lr=0.01`.
    `verbose=True` prints what the command would. The run lies in a temporary folder that goes with this object,
    unless you give a `run_dir`.

    `X` is a list or array of paths, PIL images, arrays or tensors; a batch; a torch or Hugging Face data set; or one
    path to anything that `conceptshift pack` reads. Floats are from 0 to 1, and not normalised.

    Attributes:
        classes_: The labels, sorted. They are the columns of `predict_proba`.
        model_: The trained model, as `trainer.load` gives it: it explains, reports, exports and saves.
    """

    classes_: np.ndarray
    model_: Predictor

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings that were given."""
        return dict(self._settings)

    def set_params(self, **settings: Any) -> Self:
        """Add or replace settings. `fit` checks them."""
        self._settings = {key: value for key, value in self._settings.items() if key not in settings} | settings
        return self

    def fit(self, X: Any, y: Any = None, X_target: Any = None, concepts: Any = None) -> Self:
        """Train a new model.

        Args:
            X: Images of the source domain.
            y: Their classes. Without it, the labels of the data set or the folder are used, by name.
            X_target: Images of the new domain. They need no labels.
            concepts: A data frame or array with a row for each image and a column for each concept: 1, 0, or NaN for
                unknown.
        """
        settings = self._by_dotted_key()
        verbose = settings.pop("verbose", False)
        if twice := [
            key
            for key, given in (("data.source", X), ("data.target", X_target))
            if given is not None and key in settings
        ]:
            raise InputError(f"{twice[0]} is given to `fit`, so leave it out of the settings.")
        data = _data_settings(settings)
        with contextlib.ExitStack() as unless_fitted, _as_input_errors(), _quiet(not verbose):
            if is_temporary := settings.get("run_dir") is None:
                settings["run_dir"] = tempfile.mkdtemp(prefix="conceptshift-")
                unless_fitted.callback(shutil.rmtree, settings["run_dir"], ignore_errors=True)
            run_dir = Path(settings["run_dir"]).expanduser()
            labels: np.ndarray | None = None
            if _is_a_spec(X):
                if y is not None or concepts is not None:
                    raise InputError(f"{X} brings its own labels. To give others, pass a list of its images as X.")
                settings["data.source"] = X
            else:
                labels = _labels(X, y)
                settings["data.source"] = _packed(X, labels.tolist(), _concepts(concepts), run_dir, "source", data)
            if X_target is not None:
                settings["data.target"] = _target(X_target, run_dir, data)
            model = train_in_this_process([settings])
            unless_fitted.pop_all()
        if is_temporary:
            _remove_with(model, run_dir)
        self.model_ = model
        self.classes_ = np.unique(model.class_names if labels is None else labels)
        if len(self.classes_) < len(model.class_names):
            self.classes_ = np.unique(model.class_names)  # data.extra_classes adds names
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, as [images, classes]."""
        answers, names = self._answers(X), [str(label) for label in self.classes_.tolist()]
        rows = np.array([[one.probabilities[name] for name in names] for one in answers]).reshape(-1, len(names))
        return rows / rows.sum(1, keepdims=True)  # float32's sums fail other libraries' checks

    def predict(self, X: Any) -> np.ndarray:
        """Each image's class, from `classes_`."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def transform(self, X: Any) -> np.ndarray:
        """Each concept's value, as [images, concepts]. `get_feature_names_out` names the columns."""
        answers = self._answers(X)
        return np.array([[*one.concepts.values()] for one in answers]).reshape(
            len(answers), len(self.model_.concept_names)
        )

    def fit_transform(self, X: Any, y: Any = None, **arguments: Any) -> np.ndarray:
        """`fit`, and then `transform` of the same images."""
        return self.fit(X, y, **arguments).transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The concepts' names."""
        check_is_fitted(self)
        return np.array(self.model_.concept_names, object)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy on all the images given. Without `y`, against the labels of the data set or the folder."""
        check_is_fitted(self)
        if y is not None:
            return float(accuracy_score(y, self.predict(X), sample_weight=sample_weight))
        with _as_input_errors():
            if _is_a_spec(X):
                data = _data_settings(self._by_dotted_key())
                X = self.model_.aligned(self.model_.image_set(X, Layout.of(data), root=Path(data.root)))
                if (X.labels < 0).any():
                    raise InputError(f"{X.title} has images without a class, so it cannot be scored.")
                truth = np.array(X.class_names)[X.labels]
            else:
                truth = _labels(X, None)
        return float(accuracy_score(truth.astype(str), self.predict(X).astype(str), sample_weight=sample_weight))

    def _by_dotted_key(self) -> dict[str, Any]:
        return dict(flatten({key.replace("__", "."): value for key, value in self._settings.items()}))

    def _answers(self, X: Any) -> list[Any]:
        check_is_fitted(self)
        with _as_input_errors():
            return self.model_.predict(X if _is_a_spec(X) or isinstance(X, ImageSet) else each_image(X))

    def __getstate__(self) -> dict[str, Any]:
        """The model's files travel in the pickle, since its folder may be gone when that is read."""
        state = dict(super().__getstate__())
        if model := state.pop("model_", None):
            state["_files"] = {file.name: file.read_bytes() for file in model.folder.iterdir() if file.is_file()}
            state["_method"] = model.description.method
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files, method = state.pop("_files", None), state.pop("_method", None)
        super().__setstate__(state)
        if files:
            folder = Path(tempfile.mkdtemp(prefix="conceptshift-"))
            for name, content in files.items():
                (folder / name).write_bytes(content)
            self.model_ = Predictor.open(folder, method=method)
            _remove_with(self.model_, folder)


def _is_a_spec(images: Any) -> bool:
    return isinstance(images, str | os.PathLike)


def _data_settings(settings: dict[str, Any]) -> Data:
    keys = [key for key in settings if key.startswith("data.") and key not in IMAGE_SETTINGS]
    return build_config({key: plain(settings[key]) for key in keys} | {"data.source": "X"}).data


def _labels(images: Any, y: Any) -> np.ndarray:
    labels = own_labels(images) if y is None else y
    if labels is None or any(label is None for label in labels):
        raise InputError("Every image of X needs a class. Give y, and give unlabelled images as X_target.")
    labels = column_or_1d(np.asarray(labels), warn=True)
    check_classification_targets(labels)
    return labels


def _concepts(table: Any) -> Concepts | None:
    if table is None:
        return None
    try:
        values = table.to_numpy(float, na_value=np.nan) if hasattr(table, "columns") else np.asarray(table, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"concepts must be numbers ({error}). pandas.get_dummies makes them from text.") from error
    if values.ndim != 2 or not (np.isnan(values) | np.isin(values, (0, 1))).all():
        raise InputError("concepts needs a row for each image and a column for each concept, of 1, 0 or NaN.")
    names = list(map(str, getattr(table, "columns", [f"column_{k}" for k in range(values.shape[1])])))
    if len(set(names)) < len(names):
        raise InputError("Each column of concepts needs a name of its own.")
    return Concepts.named(names, np.nan_to_num(values, nan=-1))


def _target(images: Any, run_dir: Path, data: Data) -> Any:
    if _is_a_spec(images):
        return images
    pictures = find_pictures(each_image(images))
    return _packed(pictures, [None] * len(pictures), None, run_dir, "target", data)


def _packed(images: Any, labels: list[Any], concepts: Concepts | None, run_dir: Path, name: str, data: Data) -> Path:
    conversion = Conversion(data.bands, data.levels)  # type: ignore[arg-type]
    try:
        return pack_held(images, labels, concepts, (run_dir / "images" / name).absolute(), conversion, data.skip_broken)
    except OtherSetError as error:
        raise InputError(f"{run_dir} holds a run on other images. Choose another run_dir, or leave it out.") from error


def _remove_with(model: Predictor, folder: Path) -> None:
    """Only the process that made the folder removes it, and not one forked from it."""
    maker = os.getpid()

    def remove() -> None:
        if os.getpid() == maker:
            shutil.rmtree(folder, ignore_errors=True)

    weakref.finalize(model, remove)


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise InputError(str(error)) from error


@contextlib.contextmanager
def _quiet(is_quiet: bool) -> Iterator[None]:
    """Warnings and the progress of long work still show."""
    with contextlib.ExitStack() as restore:
        if is_quiet:
            restore.enter_context(contextlib.redirect_stdout(io.StringIO()))
            for logger in map(logging.getLogger, LOGGERS):
                restore.callback(logger.setLevel, logger.level)
                logger.setLevel(logger.level or logging.WARNING)
        yield
