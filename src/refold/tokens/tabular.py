"""Rows of text as one stream of ids. A window cut from the stream may start and end mid-row."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from refold.data.values import Array
from refold.errors import DataError, UsageError
from refold.tokens.coders import MISSING_TEXT
from refold.tokens.digits import Range

END_OF_DOCUMENT = "<|endoftext|>"
END_OF_ROW = "\n"


class CellCodes(Protocol):
    """What the tokenizer needs of `ColumnCodes`."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def sizes(self) -> dict[str, int]: ...

    def ranges(self) -> list[Range]: ...

    def encode(self, name: str, values: Iterable[Any]) -> Array: ...

    def decode_text(self, name: str, ids: Any) -> list[str | None]: ...

    def to_dict(self) -> dict[str, Any]: ...


class _Row(NamedTuple):
    cells: list[str | None]
    end: str
    """The marker after it, which the last row may lack."""
    line: int


class TabularTokenizer:
    """Turns rows of text into one stream of ids, and back. Get one from `ColumnCodes.tokenizer`.

    After the columns' ids come the markers: `<|endoftext|>`, the newline, and each of `special_tokens`. Every marker
    ends a row, and none is ever added unasked.
    """

    def __init__(self, codes: CellCodes, delimiter: str, special_tokens: Sequence[str]) -> None:
        self._markers = (END_OF_DOCUMENT, END_OF_ROW, *special_tokens)
        if not delimiter or set(delimiter) & set('"\n\r') or delimiter in self._markers:
            raise UsageError(f"the delimiter {delimiter!r} would be mistaken for a quote or a marker. Choose another.")
        if isinstance(special_tokens, str) or not all(self._markers) or len(set(self._markers)) < len(self._markers):
            raise UsageError("`special_tokens` must be a list of texts that are new, and not empty.")
        self.codes, self.delimiter = codes, delimiter
        self.end_of_document, self.end_of_row = codes.vocab_size, codes.vocab_size + 1
        self.vocab_size = codes.vocab_size + len(self._markers)
        self._sizes = codes.sizes
        self._offsets = list(accumulate(self._sizes.values(), initial=0))
        self._ranges = codes.ranges()
        stop = "|".join(map(re.escape, sorted((*self._markers, delimiter), key=len, reverse=True)))
        space = rf"(?:(?!{stop})\s)*"
        self._cell = re.compile(rf'(?:{space}"((?:[^"]|"")*)"{space}|((?:(?!{stop}).)*))({stop}|\Z)')
        self._needs_quotes = re.compile(rf'{stop}|^[\s"]|\s\Z|\A\Z')
        # Only where a column has both the text `nan` and missing cells does it take quotes to tell them apart.
        categories = {column["name"]: column["fitted"].get("values", ()) for column in codes.to_dict()["columns"]}
        self._has_both = {name for name, values in categories.items() if None in values and MISSING_TEXT in values}

    @property
    def special_ids(self) -> dict[str, int]:
        """The id of each marker, by its text."""
        return {marker: self.end_of_document + number for number, marker in enumerate(self._markers)}

    def encode(self, text: str) -> Array:
        """Cells are stripped, unless they are in double quotes. A short first row holds the last columns."""
        rows, width, special = self._rows(text), len(self._sizes), self.special_ids
        cells: list[list[str | None]] = [[] for _ in range(width)]
        places: list[list[int]] = [[] for _ in range(width)]
        ends: dict[int, int] = {}
        length = 0
        for number, row in enumerate(rows):
            if row.cells and len(row.cells) != width and (len(row.cells) > width or (number and row.end)):
                raise DataError(
                    f"the row has {len(row.cells)} cells, and the table {width} columns. Only a window's first "
                    "and last rows may be short. Quote a cell that holds the delimiter.",
                    line=row.line,
                )
            for column, cell in enumerate(row.cells, width - len(row.cells) if row.end else 0):
                cells[column].append(cell)
                places[column].append(length)
                length += self._offsets[column + 1] - self._offsets[column]
            if row.end:
                ends[length] = special[row.end]
                length += 1
        ids = np.empty(length, np.int64)
        ids[list(ends)] = list(ends.values())
        for (name, size), values, starts in zip(self._sizes.items(), cells, places, strict=True):
            ids[np.array(starts, np.int64)[:, None] + np.arange(size)] = self.codes.encode(name, values)
        return ids

    def decode(self, ids: Any) -> str:
        """A cell that either edge cuts is left out. Ids with no marker among them start a row."""
        ids, starts, stops, origins = self._aligned(ids)
        rows: list[list[str]] = [[] for _ in starts]
        for (name, size), offset in zip(self._sizes.items(), self._offsets, strict=False):
            whole = np.flatnonzero((origins + offset >= starts) & (origins + offset + size <= stops))
            texts = self.codes.decode_text(name, ids[origins[whole, None] + offset + np.arange(size)])
            for row, text in zip(whole.tolist(), texts, strict=True):
                rows[row].append(self._written(name, text))
        ends = [self._markers[id - self.end_of_document] for id in ids[stops[:-1]].tolist()]
        return "".join(self.delimiter.join(row) + end for row, end in zip(rows, [*ends, ""], strict=True))

    def next_range(self, ids: Any) -> Range:
        """The half-open range of ids that may follow these, for constrained decoding."""
        ids = checked_ids(ids).ravel()
        if len(ids) == 0 or ids[-1] in range(self.end_of_document, self.vocab_size):
            return self._ranges[0]
        # No two positions share an id, so the last one says where the row has got to.
        following = [*self._ranges[1:], (self.end_of_document, self.end_of_row + 1)]
        for (start, stop), after in zip(self._ranges, following, strict=True):
            if start <= ids[-1] < stop:
                return after
        raise self._unknown(ids[-1])

    def _rows(self, text: str) -> list[_Row]:
        rows: list[_Row] = []
        cells: list[str | None] = []
        names, line = list(self._sizes), 1
        for match in self._cell.finditer(text):
            quoted, bare, end = match.groups()
            is_empty = quoted is None and not bare.strip() and not cells and end != self.delimiter
            if not is_empty:
                cells.append(bare.strip() if quoted is None else _Quoted(quoted.replace('""', '"')))
            if end != self.delimiter and (cells or end not in ("", END_OF_ROW)):
                columns = names[-len(cells) :] if end else names
                for position, (name, cell) in enumerate(zip(columns, cells, strict=False)):
                    if name in self._has_both and cell == MISSING_TEXT and not isinstance(cell, _Quoted):
                        cells[position] = None
                rows.append(_Row(cells, end, line))
                cells = []
            line += match[0].count("\n")
        return rows

    def _written(self, name: str, text: str | None) -> str:
        if text is None:
            return MISSING_TEXT
        looks_missing = text == MISSING_TEXT and name in self._has_both
        return '"' + text.replace('"', '""') + '"' if looks_missing or self._needs_quotes.search(text) else text

    def _aligned(self, given: Any) -> tuple[Array, Array, Array, Array]:
        """The ids; and for each row where it starts and stops, and where it would start if it were whole."""
        ids, length = checked_ids(given), len(self._ranges)
        if ids.ndim != 1:
            raise DataError(f"the ids have the shape {ids.shape}. Pass one sequence at a time.")
        if (unknown := (ids < 0) | (ids >= self.vocab_size)).any():
            raise self._unknown(ids[unknown][0])
        markers = np.flatnonzero(ids >= self.end_of_document)
        starts, stops = np.append(0, markers + 1), np.append(markers, len(ids))
        wrong = stops - starts > length
        wrong[1:-1] = ~np.isin(stops - starts, (0, length))[1:-1]
        if wrong.any():
            row = int(wrong.argmax())
            raise DataError(
                f"the row that starts at position {starts[row]} has {stops[row] - starts[row]} ids, and a row of "
                f"this table has {length}. Sample within `next_range`."
            )
        origins = np.append(markers - length, starts[-1])
        for row in (0, -1):  # Cells that are cut are never decoded, so nothing else would check them.
            for place in range(starts[row], stops[row]):
                column = int(np.searchsorted(self._offsets, place - origins[row], "right")) - 1
                start, stop = self._ranges[place - origins[row]]
                if not start <= ids[place] < stop:
                    raise DataError(
                        f"the id {ids[place]} at position {place} is outside {start} to {stop - 1}. "
                        "Sample within `next_range`, and decode with the codes that encoded.",
                        field=list(self._sizes)[column],
                    )
        return ids, starts, stops, origins

    def _unknown(self, id: int) -> DataError:
        return DataError(f"the id {id} is outside 0 to {self.vocab_size - 1}. Decode with the codes that encoded.")


class _Quoted(str):
    """A cell that was in quotes."""


def checked_ids(given: Any) -> Array:
    """As int64. Floats pass only if they are whole, so that logits or a NaN never become a token."""
    try:
        ids = np.asarray(given)
    except ValueError:
        raise DataError("the rows of ids differ in length. Give every cell all of its ids.") from None
    if ids.dtype.kind not in "iu":
        whole = np.isfinite(ids) & (ids == np.rint(ids)) if ids.dtype.kind == "f" else np.zeros(ids.shape, bool)
        if not whole.all():
            raise DataError(f"{ids[~whole].tolist()[0]!r} is no token id. Pass whole numbers.")
        ids = np.clip(ids.astype(np.float64), -(2.0**62), 2.0**62)
    return ids.astype(np.int64, copy=False)
