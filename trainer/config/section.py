"""What every group of settings is built from."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A group of settings."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _other_whole_numbers(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Flags give text, and pydantic takes neither `1e4` and `0x10` for numbers nor `2` for Literal[2]."""
        try:
            return validate(value)
        except ValidationError as error:
            if isinstance(value, str) and error.errors()[0]["type"] == "literal_error":
                with contextlib.suppress(ValueError, RecursionError):
                    return validate(json.loads(value))
            if isinstance(value, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,16}|[0-9]+(\.[0-9]*)?[eE]\+?[0-9]", value):
                return validate(int(value, 16) if "x" in value else float(value))
            raise
