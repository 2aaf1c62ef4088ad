"""The views that a method trains on and is judged on."""

import dataclasses
import typing
from typing import Any, Self

from pydantic import Field, create_model, model_validator

from data_shards import View
from trainer.config.section import Section


class _ViewSection(Section):
    def at(self, size: int) -> View:
        return View(size=size, **self.model_dump())

    @model_validator(mode="after")
    def _is_a_view(self) -> Self:
        self.at(32)
        return self


# The fields of data_shards.View, less its size, which `data.image_size` sets for all views at once.
_view_types = typing.get_type_hints(View)
_view_fields: dict[str, Any] = {
    field.name: (_view_types[field.name], field.default) for field in dataclasses.fields(View) if field.name != "size"
}
if typing.TYPE_CHECKING:
    ViewSection = _ViewSection
else:
    ViewSection = create_model("ViewSection", __base__=_ViewSection, **_view_fields)


class Views(Section):
    train: ViewSection = Field(default_factory=ViewSection)
    """The view that is classified in training."""
    target: ViewSection | None = None
    """Replaces `views.train` for target images."""
    strong: ViewSection = Field(default_factory=ViewSection)
    """The heavily augmented view of contrastive and consistency losses."""
    eval: ViewSection = Field(default_factory=ViewSection)
    """The view of evaluation and prediction."""
