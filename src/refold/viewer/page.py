"""The one page, which the viewer serves and the report is a snapshot of. It loads no script or style but its own."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from refold._version import __version__
from refold.check.findings import CODES
from refold.data.dataset import Dataset
from refold.viewer.preview import cameras_in
from refold.viewer.templates import legible, render

_SCRIPTS = ("dom", "source", "edits", "list", "plots", "player", "findings", "app")


def about(dataset: Dataset | None, name: str) -> dict[str, Any]:
    """What the page knows from its start. Without a dataset, that did not open."""
    return {
        "name": legible(name, 200),
        "format": dataset.reader.format if dataset is not None else "",
        "fps": dataset.schema.fps if dataset is not None else None,
        "noun": "row" if dataset is not None and dataset.reader.has_rows else "episode",
        "spans": dataset.spans if dataset is not None else [],
        "hasCameras": dataset is not None and bool(cameras_in(dataset.schema)),
        "codes": {code: [own.severity, own.title] for code, own in CODES.items()},
    }


def as_json(data: Any) -> str:
    """In ASCII, and with nothing that could end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c").replace("&", "\\u0026")


def page_html(data: Mapping[str, Any], overview: str = "") -> str:
    assets = resources.files("refold.viewer") / "assets"
    script = '"use strict";\n' + "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    return render(
        "page.html",
        name=data["name"],
        version=__version__,
        is_live="snapshot" not in data,
        style=(assets / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=as_json(data),
        overview=overview,
    )
