"""How models and explanations draw themselves in a notebook. Styles are inline, since viewers strip others."""

import base64
import functools
from collections.abc import Sequence
from typing import Any

import jinja2

_IMAGES, _CONCEPTS = 8, 6


def explanations_html(explanations: Sequence[Any]) -> str:
    return _render("explanations.html", shown=explanations[:_IMAGES], count=len(explanations), most=_CONCEPTS)


def facts_html(title: str, rows: Sequence[tuple[str, str]]) -> str:
    return _render("facts.html", title=title, rows=rows)


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return templates
