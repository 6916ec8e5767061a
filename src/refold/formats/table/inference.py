"""Give a column of text the type that its cells spell. A notation that could mean two things is an error."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Context, Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from refold.errors import MetadataError, warn
from refold.formats.table.arrow import as_type
from refold.formats.table.formulas import looks_escaped, unescape
from refold.formats.table.options import CsvOptions

_MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
# Words that could as well be a category, so they count among numbers only.
_MISSING_NUMBER = ("None", "na", "NAN", "-nan", "\\N")
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER_LIKE = r"^[-+−(]?[$€£¥]? ?-?(\d+|\d{1,3}([., '’\x{a0}\x{202f}]\d{3})+)([.,]\d+)?[ \x{a0}]?[$€£¥%)]?$"
_SAMPLE = 1000
_FLOAT_DIGITS = 15


class TypedColumn(NamedTuple):
    values: pa.ChunkedArray
    digits: pa.ChunkedArray | None = None
    """Of numbers: their text, with a decimal point and no thousands separator."""
    spellings: dict[str, str] | None = None
    """Of true and false, unless they are in lower case."""


def as_recorded(name: str, cells: pa.ChunkedArray, recorded: pa.DataType, options: CsvOptions) -> TypedColumn:
    """A column that we wrote, whose type is known."""
    if recorded == pa.string():
        return TypedColumn(unescape(cells) if options.escaped else cells)
    try:
        if recorded == pa.bool_():
            return _booleans(cells)
        return TypedColumn(as_type(_without_point(cells) if pa.types.is_integer(recorded) else cells, recorded), cells)
    except pa.ArrowInvalid as error:
        raise MetadataError(
            f"refold.json says that it holds {recorded}, and it does not ({error}). Fix the cell, or copy the file "
            "elsewhere to read it as it now is.",
            field=name,
        ) from None


class TypeInference:
    """Types all the columns of one file, since one column can show what another's marks mean."""

    def __init__(self, name: str, columns: Mapping[str, pa.ChunkedArray], options: CsvOptions, delimiter: str) -> None:
        self._name, self._columns, self._options, self._delimiter = name, columns, options, delimiter
        self._markers = ("", *(_MISSING if options.missing is None else options.missing))
        markers = self._markers + _MISSING_NUMBER * (options.missing is None)
        self._trimmed = {name: pc.utf8_trim_whitespace(cells) for name, cells in columns.items()}
        self._present = {name: pc.if_else(_among(cells, markers), None, cells) for name, cells in self._trimmed.items()}
        self._marks = {name: self._possible_marks(name) for name in columns}
        settled = {name: marks[0] for name, marks in self._marks.items() if len(marks) == 1}
        self._known_marks = {mark for name, mark in settled.items() if _contains(self._present[name], mark)}
        """The decimal marks that some column leaves no doubt about."""

    def typed(self) -> dict[str, TypedColumn]:
        numbers = {name: column for name in self._columns if (column := self._numbers(name))}
        return {name: numbers.get(name) or self._text(name, list(numbers)) for name in self._columns}

    def _thousands(self, decimal: str) -> str:
        return self._options.thousands or _OTHER_MARK[decimal]

    def _number_pattern(self, decimal: str) -> str:
        mark = re.escape(decimal)
        grouped = rf"[1-9]\d{{0,2}}(\x{{{ord(self._thousands(decimal)):x}}}\d{{3}})+({mark}\d*)?"
        return rf"^[-+−]?((\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?|{grouped}|(?i:inf|infinity))$"

    def _possible_marks(self, name: str) -> list[str]:
        """The decimal marks with which every cell is a number."""
        cells, options = self._present[name], self._options
        marks = [mark for mark in options.decimal or ".," if mark != options.thousands and name not in options.text]
        marks = [mark for mark in marks if _all(cells, self._number_pattern(mark))]
        # A postcode's leading zeros are part of it.
        return [] if marks and _first(cells, pc.match_substring_regex(cells, r"^0\d+$")) else marks

    def _decimal(self, name: str) -> str | None:
        cells, marks = self._present[name], self._marks[name]
        if len(marks) < 2:
            # Without a sign that this file groups digits so, 10.100.200.250 is an address, and 1,2 a list.
            is_foreign = marks == [","] and self._known_marks != {","} and self._delimiter != ";"
            is_stated = self._options.decimal or self._options.thousands
            return None if not marks or (is_foreign and not is_stated) else marks[0]
        example = _first(cells, pc.match_substring_regex(cells, "[.,]"))
        if example and len(self._known_marks) == 1:
            return next(iter(self._known_marks))
        if not example or (self._delimiter != ";" and not _contains(cells, ",")):
            return "."
        raise MetadataError(
            f"the mark in {example!r} could be a decimal mark or a thousands separator. Say which marks decimals, "
            "with `--read decimal=,` or `--read decimal=.`",
            field=name,
        )

    def _numbers(self, name: str) -> TypedColumn | None:
        cells, decimal = self._present[name], self._decimal(name)
        is_empty = cells.null_count == len(cells)
        if decimal is None or (is_empty and pc.any(_among(self._trimmed[name], _MISSING_NUMBER)).as_py()):
            return None
        for old, new in ((self._thousands(decimal), ""), (decimal, "."), ("−", "-")):
            if old != new and _contains(cells, old):
                cells = pc.replace_substring(cells, old, new)
        cells = pc.ascii_ltrim(cells, "+")
        if not is_empty and _all(cells, r"^-?\d+(\.0*)?$"):
            with suppress(pa.ArrowInvalid):
                return TypedColumn(_without_point(cells).cast(pa.int64()), cells)
            if not _contains(cells, "."):  # As floats, such long whole numbers would lose digits.
                return None
        long = cells.filter(pc.greater(pc.binary_length(cells), _FLOAT_DIGITS))
        if rounded := next(filter(_is_rounded, long[:20].to_pylist()), None):
            warn(
                f"{self._name}: {rounded} in {name!r} has more digits than float64 holds. A CSV copy keeps them, and "
                f"all else rounds them. `--read 'text={name}'` keeps the column as text."
            )
        return TypedColumn(cells.cast(pa.float64()), cells)

    def _text(self, name: str, numeric: list[str]) -> TypedColumn:
        trimmed, present, options = self._trimmed[name], self._present[name], self._options
        cells, markers = trimmed if options.trim else self._columns[name], self._markers
        if name in options.text:
            markers = ("", *(options.missing or ()))
        elif present.null_count < len(cells) and _all(present, "^(?i:true|false)$"):
            return _booleans(present)
        else:
            self._warn_if_nearly_numbers(name)
            self._warn_if_padded_or_missing(name, numeric)
        if options.escaped is None and looks_escaped(cells):
            warn(
                f"{self._name}: cells of {name!r} start with an apostrophe that may only keep a spreadsheet "
                "from running them. `--read escaped=true` takes it off."
            )
        return TypedColumn(pc.if_else(_among(trimmed, markers), None, unescape(cells) if options.escaped else cells))

    def _warn_if_padded_or_missing(self, name: str, numeric: list[str]) -> None:
        cells, trimmed = self._columns[name], self._trimmed[name]
        padded = _first(cells, pc.and_(pc.not_equal(cells, trimmed), pc.not_equal(trimmed, "")))
        if padded and self._options.trim is None:
            warn(
                f"{self._name}: kept the spaces around {padded[:40]!r} in {name!r}. `--read trim=true` takes them off."
            )
        marker = _first(trimmed, _among(trimmed, _MISSING)) if self._options.missing is None else None
        if marker and not any(pc.index(self._trimmed[other], marker).as_py() >= 0 for other in numeric):
            warn(f"{self._name}: read {marker!r} in {name!r} as a missing cell. `--read text={name}` keeps it as text.")

    def _warn_if_nearly_numbers(self, name: str) -> None:
        cells = self._present[name].drop_null()
        if (pc.mean(pc.match_substring_regex(cells[:_SAMPLE], _NUMBER_LIKE)).as_py() or 0) < 0.5:
            return
        number = self._number_pattern(self._options.decimal or ("," if self._known_marks == {","} else "."))
        if odd := _first(cells, pc.invert(pc.match_substring_regex(cells, number))):
            remedy = (
                "Name its marks with `--read decimal=MARK` and `--read thousands=MARK`, take any unit off, or keep it"
                if any(map(str.isdigit, odd))
                else f"If that marks a missing cell, pass `--read 'missing={odd}'`; if not, keep the column"
            )
            warn(
                f"{self._name}: {name!r} is read as text, since {odd!r} in it is not a number. "
                f"{remedy} as text with `--read 'text={name}'`."
            )


def _all(cells: pa.ChunkedArray, pattern: str) -> bool:
    parts = (cells[:_SAMPLE], cells)  # Most columns that fail do so early.
    return all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in parts)


def _first(cells: pa.ChunkedArray, chosen: pa.ChunkedArray) -> str | None:
    index = pc.index(chosen, True).as_py()
    return None if index < 0 else str(cells[index].as_py())


def _contains(cells: pa.ChunkedArray, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, mark)).as_py())


def _among(cells: pa.ChunkedArray, words: tuple[str, ...]) -> pa.ChunkedArray:
    return pc.is_in(cells, pa.array(words, pa.string()))


def _booleans(cells: pa.ChunkedArray) -> TypedColumn:
    values = cells.cast(pa.bool_())
    spellings = {word.lower(): word for word in pc.unique(cells).drop_null().to_pylist()}
    return TypedColumn(values, spellings=None if all(lower == word for lower, word in spellings.items()) else spellings)


def _without_point(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """pandas writes whole numbers as 2007.0 once one of them is missing."""
    return pc.replace_substring_regex(cells, r"\.0*$", "") if _contains(cells, ".") else cells


def _is_rounded(number: str) -> bool:
    """Whether the nearest float, printed in its shortest form or with as many digits, is another number."""
    exact, nearest = Decimal(number), float(number)
    as_long = Context(len(exact.as_tuple().digits)).create_decimal_from_float(nearest)
    return exact not in (Decimal(repr(nearest)), as_long)
