"""Which images a run uses, and how their labels and pixels are read."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from trainer.config.section import Section


class Data(Section):
    root: str = "data"
    """Where named data sets and relative paths are looked for first; public sets are downloaded into it."""
    source: str | list[str] | None = None
    """Labelled images: packed shards or anything `pack` reads. A list gives several source domains."""
    target: str | None = None
    """Images of the new domain. Their labels, if any, are used only for `data.shots`."""
    test: str | None = None
    """Labelled images of the new domain, to report scores. They never train, stop or select."""
    concepts: str | None = None
    """A table of concepts by class or by image."""
    concept_words: str | None = None
    """A text file with one concept phrase a line, such as "has wheels". `text_model` labels the images with them."""
    image_column: str | None = None
    """The column of image paths, in every table that has it. A list's fields go by number."""
    label_column: str | list[str] | None = None
    """The column of classes, several one-hot columns, or none."""
    concept_columns: str | list[str] | None = None
    """The only concept columns, or none. * stands for any text, and NAME::* gives a concept for each value."""
    ignore_columns: str | list[str] | None = None
    """Columns to leave out."""
    present_values: str | list[str] | None = None
    """Cells that mean that a concept is present, beside yes and true."""
    absent_values: str | list[str] | None = None
    """Cells that mean absent, such as -1."""
    unknown_values: str | list[str] | None = None
    """Cells that mean unknown, beside empty ones and NA."""
    bands: Annotated[list[PositiveInt], Field(min_length=1, max_length=3)] | None = None
    """The bands or pages of TIFF and DICOM images to show, from 1: one for grey, or three such as 4,3,2."""
    levels: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The values of 16-bit and float images that become black and white. They are measured if not given."""
    extra_classes: list[str] = Field(default_factory=list)
    """Classes that other domains have and the source lacks, such as DomainNet's painting lacks t-shirt."""
    image_size: Annotated[int, Field(ge=8, le=2048)] | Literal["auto"] = "auto"
    """Side in pixels; auto is 32 for images of up to 64 pixels, and otherwise their size up to 224."""
    shots: NonNegativeInt = 0
    """Labelled target images per class, drawn from `data.target`; 0: none."""
    validation_shots: NonNegativeInt = 3
    """Further target images per class drawn for validation, when `data.shots` is set."""
    labelled: str | list[str] | None = None
    """Labelled target images, such as a published list or the files of `suggest`, used in place of a draw."""
    validation: str | None = None
    """A published list of target validation images, used in place of a draw."""
    drop_overlap: bool = True
    """False scores test images that `data.labelled` or `data.validation` also hold, as some published results do."""
    development: NonNegativeInt = 0
    """Hold this many target images out of training and score them in place of `data.test`; for tuning."""
    source_validation: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Share of the source held out for validation."""
    balanced: bool = False
    """Draw every class equally often from the labelled images, for a source with rare classes."""
    source_skew: Annotated[float, Field(ge=1)] = 1.0
    """For experiments: thin the source so that the first class is this many times the last."""
    skew: Annotated[float, Field(ge=1)] = 1.0
    """For experiments: thin the target and test sets so that the first class is this many times the last."""
    absent_classes: list[str] = Field(default_factory=list)
    """For experiments: leave these classes out of every set but the source."""
    split_seed: NonNegativeInt = 0
    """Seed of the few-shot, validation and development draws."""
    skip_broken: bool = False
    """Go on without missing or unreadable images."""

    @field_validator("bands", "levels", mode="before")
    @classmethod
    def _between_commas(cls, value: Any) -> Any:
        return str(value).split(",") if isinstance(value, str | int) else value
