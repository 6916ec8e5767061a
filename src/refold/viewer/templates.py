"""Fill in the templates in `assets`. Whatever comes from data is shown as text."""

from __future__ import annotations

from typing import Any

import jinja2
from markupsafe import Markup

from refold.errors import counted, printable


def legible(text: str, most: int) -> str:
    """Data as a page can hold it: cut short, and with control characters and stray bytes spelt out."""
    shown = printable(text[:most])
    return f"{shown[:most]}…" if max(len(text), len(shown)) > most else shown


def _as_text(value: Any) -> Any:
    return legible(value, 600) if isinstance(value, str) and not isinstance(value, Markup) else value


_ASSETS = jinja2.PackageLoader("refold.viewer", "assets")
_JINJA = jinja2.Environment(loader=_ASSETS, autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_as_text)
# `trusted` is for what this package computed: pictures, paths, and its own parts of the page.
_JINJA.filters.update(grouped="{:,}".format, counted=counted, trusted=Markup)


def render(template: str, /, **values: Any) -> str:
    return _JINJA.get_template(template).render(values)
