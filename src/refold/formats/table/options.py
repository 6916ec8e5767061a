"""What `--read` can say about a CSV file."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt

from refold.transforms.options import Options


def _mark(given: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
    if len(mark) != 1 or mark in '"\r\n' or mark.isalnum():
        raise ValueError("expected one mark, or the word tab or space")
    return mark


def _ascii(mark: str) -> str:
    if not mark.isascii():
        raise ValueError("expected an ASCII character")
    return mark


Mark = Annotated[str, AfterValidator(_mark)]
Texts = Annotated[tuple[str, ...], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)]


class CsvOptions(Options):
    """None leaves it to the file. docs/tables.md describes each."""

    delimiter: Annotated[Mark, AfterValidator(_ascii)] | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Mark | None = None
    encoding: str = "utf-8"
    skip_rows: NonNegativeInt | None = None
    skip_footer: NonNegativeInt = 0
    header: bool | None = None
    missing: Texts | None = None
    text: Texts = ()
    trim: bool | None = None
    blank_rows: Literal["skip", "keep"] | None = None
    escaped: bool | None = None


AS_WRITTEN = {"delimiter": ",", "skip_rows": 0, "header": True, "trim": False, "blank_rows": "keep", "escaped": True}
"""The options of a file that refold wrote, which leave nothing to guess."""
