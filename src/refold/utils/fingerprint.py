from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Iterable
from typing import Any


def fingerprint(data: Any) -> str:
    """A short hash of JSON data that is the same in every process and release."""
    text = json.dumps(data, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def own_source_code(used: Iterable[Any]) -> list[str]:
    """For each class or function that is not refold's: its whole module, where its helpers and constants are.

    It is empty for one that was typed at a prompt.
    """

    def source(code: Any) -> str:
        try:
            return inspect.getsource(inspect.getmodule(code) or code)
        except (OSError, TypeError):
            return ""

    return [source(code) for code in used if not str(getattr(code, "__module__", "")).startswith("refold.")]
