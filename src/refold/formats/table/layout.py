"""How a delimited file is laid out: what the user says, and for the rest what its first rows show."""

from __future__ import annotations

import codecs
import csv
import io
from collections import Counter
from itertools import islice
from statistics import median_high
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt

from refold.errors import MetadataError, warn
from refold.storage import Location
from refold.transforms.options import Options

# In a tie the rarer one wins, since commas also turn up inside cells.
_DELIMITERS = "\t;|,"
_HEAD_CHARACTERS = 1 << 20
_HEAD_ROWS = 200


def _character(given: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(given, given)
    if len(character) != 1 or character in '"\r\n' or character.isalnum():
        raise ValueError("expected one mark, or the word tab or space")
    return character


def _delimiter(given: str) -> str:
    if not _character(given).isascii():
        raise ValueError("expected an ASCII character")
    return _character(given)


def _encoding(given: str) -> str:
    try:
        return codecs.lookup(given).name if "".encode(given) is not None else given
    except LookupError:
        raise ValueError("expected an encoding, such as cp1252 or utf-16") from None


def _listed(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class CsvOptions(Options):
    """None leaves it to the file. docs/tables.md describes each."""

    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Annotated[str, AfterValidator(_character)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    skip_rows: NonNegativeInt | None = None
    skip_footer: NonNegativeInt = 0
    header: bool | None = None
    missing: Texts | None = None
    text: Texts = ()
    trim: bool | None = None
    blank_rows: Literal["skip", "keep"] | None = None
    escaped: bool | None = None


class Layout(NamedTuple):
    delimiter: str
    skipped_lines: int
    first_row: list[str]
    width: int
    """One more than the first row has, where every other row ends in a delimiter."""


class _Row(NamedTuple):
    cells: list[str]
    lines_before: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def wrong_encoding(encoding: str) -> MetadataError:
    return MetadataError(
        f"it is not {encoding} text. Name its encoding, as in `--read encoding=cp1252` for Excel's CSV, or "
        "`--read encoding=utf-16` for its Unicode Text."
    )


def find_layout(file: Location, options: CsvOptions, is_ours: bool) -> Layout:
    try:
        with io.TextIOWrapper(file.open(), options.encoding, newline="") as stream:
            head = stream.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
    except UnicodeError:
        raise wrong_encoding(options.encoding) from None
    if "\0" in head[:2]:
        raise wrong_encoding(options.encoding)
    lines = io.StringIO(head.replace("\0", " "), newline="").readlines()[options.skip_rows or 0 :]
    delimiters = options.delimiter or ("," if is_ours else _DELIMITERS)
    candidates = {delimiter: _rows(lines, delimiter) for delimiter in delimiters}
    delimiter = max(candidates, key=lambda delimiter: _agreement(candidates[delimiter], delimiter))
    rows = [row for row in candidates[delimiter] if row.filled or is_ours]
    if not rows:
        raise MetadataError("it is empty, or its first row never ends. Point to a table with a header row.")
    titles = 0 if is_ours or options.skip_rows is not None else _count_titles(rows)
    skipped = (options.skip_rows or 0) + rows[titles].lines_before
    if titles:
        title = lines[rows[0].lines_before].strip()[:60]
        warn(
            f"{file.name}: took line {skipped + 1} for the header, and passed over the title {title!r}. "
            "`--read skip_rows=N` says how many lines come before the header."
        )
    first, *rest = (row.cells for row in rows[titles:])
    has_spare = options.header is not False and rest and all(cells[len(first) :] == [""] for cells in rest)
    return Layout(delimiter, skipped, first, len(first) + bool(has_spare))


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    reader, rows, before = csv.reader(lines, delimiter=delimiter), [], 0
    try:
        for cells in islice(reader, _HEAD_ROWS):
            rows.append(_Row(cells, before))
            before = reader.line_num
    except csv.Error:  # A cell too long for this parser. The rows before it say enough.
        pass
    return rows


def _agreement(rows: list[_Row], delimiter: str) -> tuple[int, bool]:
    """How many rows this delimiter cuts into the same number of cells."""
    widths = Counter(len(row.cells) for row in rows if row.filled)
    uncut = widths.pop(1, 0)
    most = max(widths.values(), default=0)
    # A mark that only some cells of a single column hold is no delimiter.
    lengths = [len(row.cells) for row in rows if row.filled]
    is_stray = uncut > most and lengths[0] == 1 and (lengths[-1] == 1 or uncut > 10)
    return (0, delimiter == ",") if is_stray or not most else (most, False)


def _count_titles(rows: list[_Row]) -> int:
    """A title starts in the first column, and fills at most half as many as the rows of the table do."""
    usual = median_high(row.filled for row in rows[len(rows) // 2 :])
    for count, row in enumerate(rows):
        if row.filled * 2 > usual or not row.cells[0].strip():
            return count
    return 0
