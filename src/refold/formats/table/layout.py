"""Find a CSV file's delimiter and header in its first rows.

`csv.Sniffer` does not serve: it gives up on a short file with a title, a footer, blank rows or a single column.
"""

from __future__ import annotations

import csv
import io
from collections import Counter
from contextlib import suppress
from itertools import islice
from statistics import median_high
from typing import NamedTuple

from refold.errors import MetadataError, warn
from refold.formats.table.options import CsvOptions

# In a tie the rarer one wins, since commas also turn up inside cells.
_DELIMITERS = "\t;|,"
_HEAD_CHARACTERS = 1 << 20
_HEAD_ROWS = 200


class Layout(NamedTuple):
    delimiter: str
    first_row: list[str]
    """The header, if there is one, with a cell for each column."""
    header_line: int
    lines_above: list[str]
    """All that comes before the first row of data."""


class _Row(NamedTuple):
    cells: list[str]
    filled: int
    start: int
    stop: int


def find_layout(name: str, text: str, options: CsvOptions) -> Layout:
    head = text[: text.find("\n", _HEAD_CHARACTERS) + 1 or None]
    lines = io.StringIO(head.replace("\0", " "), newline="").readlines()  # Python 3.10's parser refuses a null.
    candidates = {mark: _rows(lines, mark, options) for mark in options.delimiter or _DELIMITERS}
    scores = {mark: _agreement(rows) for mark, rows in candidates.items()}
    delimiter = max(scores, key=scores.__getitem__) if any(scores.values()) else options.delimiter or ","
    if not (rows := candidates[delimiter]):
        raise MetadataError("it is empty, or its first row never ends. Point to a table with a header row.")
    first, *rest = rows if options.skip_rows is not None else _without_titles(rows)
    if first != rows[0]:
        warn(
            f"{name}: took line {first.start + 1} for the header, and passed over the title "
            f"{lines[rows[0].start].strip()[:60]!r}. `--read skip_rows=N` says how many lines come before the header."
        )
    if options.header is False:
        return Layout(delimiter, first.cells, first.start + 1, lines[: first.start])
    # Some programs end every row with a delimiter, but not the header.
    has_spare = bool(rest) and all(row.cells[len(first.cells) :] == [""] for row in rest)
    return Layout(delimiter, first.cells + [""] * has_spare, first.start + 1, lines[: first.stop])


def _rows(lines: list[str], delimiter: str, options: CsvOptions) -> list[_Row]:
    """The first rows that hold anything. A header may be blank only where the options say that it comes first."""
    start = skipped = options.skip_rows or 0
    reader, rows = csv.reader(lines[skipped:], delimiter=delimiter), []
    with suppress(csv.Error):  # A cell too long for this parser. The rows before it say enough.
        for cells in islice(reader, _HEAD_ROWS):
            rows.append(_Row(cells, sum(bool(cell.strip()) for cell in cells), start, skipped + reader.line_num))
            start = rows[-1].stop
    return [row for row in rows if row.filled or (row.cells and row.start == options.skip_rows == 0 and options.header)]


def _agreement(rows: list[_Row]) -> int:
    """How many rows are cut into the same number of cells."""
    widths = Counter(len(row.cells) for row in rows)
    uncut = widths.pop(1, 0)
    most = max(widths.values(), default=0)
    # A mark that only some cells of a single column hold is no delimiter.
    is_stray = uncut > most and len(rows[0].cells) == 1 and (len(rows[-1].cells) == 1 or uncut > 10)
    return 0 if is_stray else most


def _without_titles(rows: list[_Row]) -> list[_Row]:
    """A title starts in the first column, and fills at most half as many as the rows of the table do."""
    usual = median_high(row.filled for row in rows[len(rows) // 2 :])
    return rows[next(n for n, row in enumerate(rows) if row.filled * 2 > usual or not row.cells[0].strip()) :]
