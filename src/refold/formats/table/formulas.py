"""Text that a spreadsheet would run as a formula gets an apostrophe in front, which our reader takes off again."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"(?:[\t\r]|\s*[-=+@＝＋－＠])"


def escape(texts: pa.Array) -> pa.Array:
    # Text that looks escaped already gets one too, so that taking one off is always right.
    return _replace(texts, rf"^('*{_FORMULA})", r"'\1")


def unescape(texts: pa.Array) -> pa.Array:
    return _replace(texts, rf"^'('*{_FORMULA})", r"\1")


def looks_escaped(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, rf"^'+{_FORMULA}")).as_py())


def _replace(texts: pa.Array, pattern: str, replacement: str) -> pa.Array:
    if not pc.any(pc.match_substring_regex(texts, pattern)).as_py():
        return texts
    return pc.replace_substring_regex(texts, pattern, replacement, max_replacements=1)
