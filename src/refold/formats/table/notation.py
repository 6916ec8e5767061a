"""Give a column of text the type that its cells spell. A notation that could mean two things is an error."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from refold.errors import MetadataError, warn
from refold.formats.table.layout import CsvOptions

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
# Words that could as well be a category, so they count among numbers only.
_MISSING_NUMBER = ("None", "na", "NAN", "-nan", "\\N")
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER_LIKE = r"^[-+−(]?[$€£¥]? ?-?(\d+|\d{1,3}([., '’\x{a0}\x{202f}]\d{3})+)([.,]\d+)?[ \x{a0}]?[$€£¥%)]?$"
_SAMPLE = 1000


def number_pattern(decimal: str, thousands: str | None = None) -> str:
    mark = re.escape(decimal)
    grouped = "" if thousands is None else rf"|[1-9]\d{{0,2}}(\x{{{ord(thousands):x}}}\d{{3}})+({mark}\d*)?"
    return rf"^[-+−]?((\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?{grouped}|(?i:inf|infinity))$"


def _matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, pattern)


def _all(cells: pa.ChunkedArray, pattern: str) -> bool:
    return all(pc.all(_matching(part, pattern)).as_py() is not False for part in (cells[:_SAMPLE], cells))


def _first(cells: pa.ChunkedArray, chosen: pa.ChunkedArray) -> str | None:
    index = pc.index(chosen, True).as_py()
    return None if index < 0 else str(cells[index].as_py())


def _holds(cells: pa.ChunkedArray, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, mark)).as_py())


def without(cells: pa.ChunkedArray, markers: tuple[str, ...], trimmed: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(trimmed, pa.array(markers, pa.string())), None, cells)


def truth_spellings(cells: pa.ChunkedArray) -> dict[str, Any]:
    """How a column of true and false spells them, unless it is as pyarrow does."""
    spellings = {word.lower(): word for word in pc.unique(cells).drop_null().to_pylist()}
    return {} if all(lower == word for lower, word in spellings.items()) else {"spellings": spellings}


class Typing:
    """Types all the columns of one file, since one column can show what another's marks mean."""

    def __init__(self, name: str, columns: Mapping[str, pa.ChunkedArray], options: CsvOptions, delimiter: str) -> None:
        self._name, self._columns, self._options, self._delimiter = name, columns, options, delimiter
        self._markers = ("", *(MISSING if options.missing is None else options.missing))
        self._number_markers = self._markers + _MISSING_NUMBER * (options.missing is None)
        self._trimmed = {name: pc.utf8_trim_whitespace(cells) for name, cells in columns.items()}
        self._cells = {name: without(cells, self._number_markers, cells) for name, cells in self._trimmed.items()}
        self._marks = {name: self._possible_marks(name) for name in columns}
        self._shown = {
            marks[0] for name, marks in self._marks.items() if len(marks) == 1 and _holds(self._cells[name], marks[0])
        }
        self.notes: dict[str, dict[str, Any]] = {}

    def columns(self) -> dict[str, pa.ChunkedArray]:
        typed = {name: self._numbers(name) for name in self._columns}
        numeric = [name for name, cells in typed.items() if cells is not None]
        return {name: self._text(name, numeric) if cells is None else cells for name, cells in typed.items()}

    def _thousands(self, decimal: str) -> str:
        return self._options.thousands or _OTHER_MARK[decimal]

    def _possible_marks(self, name: str) -> list[str]:
        """The decimal marks with which every cell is a number."""
        cells, options = self._cells[name], self._options
        marks = [mark for mark in options.decimal or ".," if mark != options.thousands]
        if name in options.text:
            return []
        marks = [mark for mark in marks if _all(cells, number_pattern(mark, self._thousands(mark)))]
        # A postcode's leading zeros are part of it.
        return [] if marks and _first(cells, _matching(cells, r"^0\d+$")) else marks

    def _decimal(self, name: str) -> str | None:
        cells, marks = self._cells[name], self._marks[name]
        if len(marks) < 2:
            # Without a sign that this file groups digits so, 10.100.200.250 is an address, and 1,2 a list.
            is_foreign = marks == [","] and self._shown != {","} and self._delimiter != ";"
            is_stated = self._options.decimal or self._options.thousands
            return None if not marks or (is_foreign and not is_stated) else marks[0]
        example = _first(cells, _matching(cells, "[.,]"))
        if example is None:
            return "."
        if len(self._shown) == 1:
            return next(iter(self._shown))
        if self._delimiter != ";" and not _holds(cells, ","):
            return "."
        raise MetadataError(
            f"the mark in {example!r} could be a decimal mark or a thousands separator. Say which marks decimals, "
            "with `--read decimal=,` or `--read decimal=.`",
            field=name,
        )

    def _numbers(self, name: str) -> pa.ChunkedArray | None:
        cells, decimal = self._cells[name], self._decimal(name)
        if decimal is None:
            return None
        if cells.null_count == len(cells):
            has_words = pc.any(pc.is_in(self._trimmed[name], pa.array(_MISSING_NUMBER))).as_py()
            return None if has_words else cells.cast(pa.float64())
        for old, new in ((self._thousands(decimal), ""), (decimal, "."), ("−", "-"), ("+", "")):
            if old != new and _holds(cells, old):
                cells = pc.replace_substring(cells, old, new)
        # pandas writes whole numbers as 2007.0 once one of them is missing.
        if not _all(cells, r"^-?\d+(\.0*)?$"):
            return cells.cast(pa.float64())
        has_points = _holds(cells, ".")
        with suppress(pa.ArrowInvalid):
            return (pc.replace_substring_regex(cells, r"\.0*", "") if has_points else cells).cast(pa.int64())
        # As floats, such long whole numbers would lose digits.
        return cells.cast(pa.float64()) if has_points else None

    def _text(self, name: str, numeric: list[str]) -> pa.ChunkedArray:
        trimmed, options = self._trimmed[name], self._options
        cells = trimmed if options.trim else self._columns[name]
        if name in options.text:
            return without(cells, ("", *(options.missing or ())), trimmed)
        if self._cells[name].null_count < len(cells) and _all(self._cells[name], "^(?i:true|false)$"):
            if spellings := truth_spellings(self._cells[name]):
                self.notes[name] = spellings
            return self._cells[name].cast(pa.bool_())
        self._warn_if_nearly_numbers(name)
        if options.trim is None and (
            padded := _first(cells, pc.and_(pc.not_equal(cells, trimmed), pc.not_equal(trimmed, "")))
        ):
            warn(
                f"{self._name}: kept the spaces around {padded[:40]!r} in {name!r}. `--read trim=true` takes them off."
            )
        marker = _first(trimmed, pc.is_in(trimmed, pa.array(MISSING))) if options.missing is None else None
        if marker and not any(pc.index(self._trimmed[other], marker).as_py() >= 0 for other in numeric):
            warn(f"{self._name}: read {marker!r} in {name!r} as a missing cell. `--read text={name}` keeps it as text.")
        return without(cells, self._markers, trimmed)

    def _warn_if_nearly_numbers(self, name: str) -> None:
        cells = self._cells[name].drop_null()
        if (pc.mean(_matching(cells[:_SAMPLE], _NUMBER_LIKE)).as_py() or 0) < 0.5:
            return
        decimal = self._options.decimal or ("," if self._shown == {","} else ".")
        if odd := _first(cells, pc.invert(_matching(cells, number_pattern(decimal, self._thousands(decimal))))):
            remedy = (
                f"If that marks a missing cell, pass `--read 'missing={odd}'`; if it is text, `--read 'text={name}'`."
            )
            if any(character.isdigit() for character in odd):
                remedy = (
                    "Name its marks with `--read decimal=MARK` and `--read thousands=MARK`, take any unit off, "
                    f"or keep it as text with `--read 'text={name}'`."
                )
            warn(f"{self._name}: {name!r} is read as text, since {odd!r} in it is not a number. {remedy}")
