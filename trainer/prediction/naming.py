"""Names for discovered concepts: those that the user gives, and those that a text model suggests."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainer.adaptation.kinds import fair_sample
from trainer.config import TEXT_MODEL
from trainer.errors import InputError
from trainer.features.table import FeaturePass
from trainer.prediction.answers import Images
from trainer.prediction.scoring import Scoring
from trainer.storage.names import Suggestion, read_names, read_suggestions, write_names, write_suggestions
from trainer.words.reader import Reader


class Naming(Scoring):
    @property
    def suggested_names(self) -> dict[str, Suggestion]:
        """The stored offers, for the discovered concepts that the user has not named."""
        offers = read_suggestions(self.folder, self.description.weights_sha256)
        return {name: offers[name] for name in self.concept_names if name in offers}

    def name_concepts(self, names: Mapping[str, str]) -> None:
        """Rename discovered concepts, and store the names in the model's folder."""
        given = self.description.given_names | read_names(self.folder)
        for old, new in names.items():
            column = self.concept_column(old)
            if column < self.model.labelled_concepts:
                raise InputError(f"{old!r} is named by the training data. Only discovered concepts can be renamed.")
            given[self.model.concept_names[column]] = new.strip()
        renamed = [given.get(name, name) for name in self.model.concept_names]
        for name in renamed:
            if not name or renamed.count(name) > 1:
                raise InputError(f"Every concept needs a name of its own, and {name!r} is not one.")
        write_names(self.folder, given)
        self.description = self.description.model_copy(update={"given_names": given})

    def suggest_names(
        self, images: Images, vocabulary: str | os.PathLike[str] | None = None, text_model: str | Reader | None = None
    ) -> dict[str, Suggestion]:
        """Find and store an offer for each discovered concept, by some of these images and a file of phrases."""
        from trainer.words.naming import best_phrases, read_vocabulary

        first = self.model.labelled_concepts
        if first == len(self.concept_names):
            raise InputError(f"{self.run_dir} has no discovered concepts to name.")
        text_model = text_model or self.description.text_model or TEXT_MODEL
        reader = text_model if isinstance(text_model, Reader) else Reader(text_model, FeaturePass(self.device))
        phrases = read_vocabulary(None if vocabulary is None else Path(vocabulary), self.class_names, reader)
        phrases = [phrase for phrase in phrases if phrase not in self.concept_names]
        images = fair_sample(self.image_set(images).without_labels(), max(300, 15 * len(self.class_names)))
        values = self.outputs(images).concepts[:, first:]
        present = values >= (0.5 if self.model.concepts_are_probabilities else np.quantile(values, 0.8, axis=0))
        found = best_phrases(present, reader.images(images), phrases, reader)
        offers = {
            self.model.concept_names[first + k]: Suggestion(name=name, fit=fit) for k, (name, fit) in found.items()
        }
        write_suggestions(self.folder, self.description.weights_sha256, offers)
        return self.suggested_names
