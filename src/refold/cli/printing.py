"""Plain text for the terminal. Whatever comes from data is printed as text, never as markup or escape codes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from refold.errors import printable

if TYPE_CHECKING:
    from refold.data.schema import Schema


def say(text: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text, keep="\n").encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def complain(level: str, text: str) -> None:
    say(f"{level}: {text}", sys.stderr)


def say_table(rows: Iterable[Sequence[str]]) -> None:
    """Indented, with aligned columns. No cell is cut or wrapped, so a key can always be copied."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def say_schema(schema: Schema) -> None:
    from refold.data.field import describe_shape

    rows = [("KEY", "KIND", "DTYPE", "SHAPE", "ROLE", "STORED AS", "CAMERA")]
    for key, field in schema.items():
        shape = describe_shape(field.window + field.shape)
        rows.append((key, field.kind, field.dtype, shape, field.role or "", field.encoding or "", field.camera or ""))
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    say_table(zip(*used, strict=True))
