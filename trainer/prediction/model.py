"""A stored model that predicts, explains, takes interventions, is scored and has its concepts named."""

from trainer.prediction.answers import Answer, Answered, Explanation, Images, Picture
from trainer.prediction.explaining import Explaining
from trainer.prediction.naming import Naming
from trainer.prediction.scoring import BATCH_SIZE

__all__ = ["BATCH_SIZE", "Answer", "Answered", "Explanation", "Images", "Picture", "StoredModel"]


class StoredModel(Explaining, Naming):
    """Each job has a file of its own in this package."""
