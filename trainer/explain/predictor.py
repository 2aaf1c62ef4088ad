"""What `trainer.load` returns: a stored model that also diagnoses, reports and exports."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from data_shards.own_outputs import remember
from data_shards.progress import waiting
from trainer.prediction.model import BATCH_SIZE, Answer, Explanation, Images, Picture, StoredModel
from trainer.prediction.notebook import facts_html
from trainer.storage.outputs import check_output

if TYPE_CHECKING:
    from trainer.explain.diagnosis import Diagnosis

__all__ = ["BATCH_SIZE", "Answer", "Explanation", "Picture", "Predictor"]


class Predictor(StoredModel):
    """What `trainer.load`, `trainer.train` and `trainer.adapt` return. In a notebook it draws itself."""

    # These import scikit-learn, matplotlib or an exporter, which prediction should not wait for.

    def diagnose(self, source: Images, target: Images) -> "Diagnosis":
        """The terms of a bound on the target's error, estimated without target labels."""
        from trainer.explain.diagnosis import diagnose

        return diagnose(self, self.image_set(source), self.image_set(target))

    def report(self, out: str | os.PathLike[str], **data: str) -> None:
        """Write the HTML report. Keywords replace settings of the run's `data` section, such as `root` or `test`."""
        from trainer.explain.report import write_report

        check_output(Path(out))
        with waiting("Making the report"):
            write_report(self, Path(out), data)
        remember(Path(out))

    def locate(
        self, image: Picture, out: str | os.PathLike[str] | None = None, concepts: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """Where these concepts are, by default the deciding ones: a map over the model's view of the image for each.

        `out` is a PNG file to draw them in.
        """
        from trainer.explain.locating import locate

        return locate(self, image, None if out is None else Path(out), concepts)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the model as one new folder, with a model card and without the paths of your data."""
        from trainer.explain.sharing import save

        save(self, Path(out).expanduser())

    def push(self, name: str, public: bool = False) -> str:
        """Upload what `save` writes to OWNER/NAME on the Hugging Face Hub. Says where it is, and who can see it."""
        from trainer.explain.sharing import push

        return push(self, name, public)

    def _repr_html_(self) -> str:
        from trainer.explain.card import short_facts

        return facts_html(str(self.run_dir), short_facts(self))

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write FILE.onnx or FILE.pt2."""
        from trainer.explain.export import export_model

        model = self.model if self.device.type == "cpu" else copy.deepcopy(self.model)
        export_model(Predictor(model, self.description, self.folder, torch.device("cpu")), Path(out))
