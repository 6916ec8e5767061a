"""A CSV or TSV file. Types and the number of rows take all of it to know, so it is read at once."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from refold.data.field import element_names
from refold.errors import MetadataError, UsageError, counted, suggest, warn
from refold.formats.table.arrow import plain_type
from refold.formats.table.formulas import unescape
from refold.formats.table.inference import TypedColumn, TypeInference, as_recorded
from refold.formats.table.layout import Layout, find_layout
from refold.formats.table.options import AS_WRITTEN, CsvOptions
from refold.formats.table.reader import TableFile, can_flatten
from refold.storage import Location
from refold.transforms.options import parse_options

_ROW_BYTES = 16 << 20
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum)\W*", re.IGNORECASE)


class DelimitedFile(TableFile):
    def __init__(self, file: Location, given: Mapping[str, Any]) -> None:
        super().__init__(file)
        options = parse_options(CsvOptions, given if self.recorded is None else {**AS_WRITTEN, **given})
        if options.decimal is not None and options.decimal == options.thousands:
            raise UsageError("`decimal` and `thousands` name the same mark. Change one.")
        layout, table = _parse(file, options)
        if options.trim is None and any(name != name.strip() for name in layout.first_row):
            options = options.model_copy(update={"trim": True})
        columns = _named(table, layout, options)
        for name in options.text:
            if name not in columns:
                raise UsageError(f"`text` names {name!r}, which is no column. {suggest(name, columns)}")
        self._columns = self._typed(columns, options, layout.delimiter)
        self.notes = {name: {"spellings": c.spellings} for name, c in self._columns.items() if c.spellings}
        self.schema = pa.schema((name, column.values.type) for name, column in self._columns.items())
        self.length = table.num_rows
        if options.header is None:
            self._check_header(layout.header_line)
        label = table[0][-1].as_py() if self.length else None
        if self.recorded is None and "skip_footer" not in given and _TOTAL.fullmatch(label or ""):
            warn(f"{file.name}: took the last row, {label!r}, for data. `--read skip_footer=1` leaves it out.")

    def cells(self, name: str, start: int, stop: int, as_text: bool = False) -> pa.ChunkedArray:
        column = self._columns[name]
        return (column.digits if as_text and column.digits is not None else column.values).slice(start, stop - start)

    def _typed(
        self, columns: Mapping[str, pa.ChunkedArray], options: CsvOptions, delimiter: str
    ) -> dict[str, TypedColumn]:
        recorded = {
            name: plain_type(field.replace(shape=()))
            for field in filter(can_flatten, (self.recorded or {}).values())
            for name in element_names(field)
        }
        unknown = {name: cells for name, cells in columns.items() if name not in recorded}
        typed = TypeInference(self.file.name, unknown, options, delimiter).typed()
        return {name: typed.get(name) or as_recorded(name, columns[name], recorded[name], options) for name in columns}

    def _check_header(self, line: int) -> None:
        """A header of numbers above columns of numbers is more likely the first row of data."""
        numeric = [name for name, column in self._columns.items() if column.digits is not None]
        if not numeric or not all(_NUMBER.fullmatch(name) for name in numeric):
            return
        numbers = [int(name) for name in numeric if name.isdecimal()]
        are_years = numbers == sorted(numbers) and all(1800 <= number <= 2200 for number in numbers)
        are_positions = numbers in ([*range(len(numbers))], [*range(1, max(2, len(numbers)) + 1)])
        if len(numbers) < len(numeric) or not (are_years or are_positions):
            raise MetadataError(
                f"the header holds numbers, such as {numeric[0]}, so it may be data. Pass `--read header=false` if "
                "it is, `--read header=true` if it is not, or name the delimiter with `--read delimiter=MARK`.",
                line=line,
            )
        if len(numbers) < 3:
            warn(f"{self.file.name}: took {numeric[0]} for a column's name. If it is data, pass `--read header=false`.")


def _decode(file: Location, encoding: str) -> str:
    try:
        text = file.read().decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise UsageError(f"the option 'encoding' is {encoding!r}: expected one such as cp1252 or utf-16.") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text[:2]:  # UTF-16 with no byte-order mark is valid UTF-8.
        raise MetadataError(
            f"it is not {encoding} text. Name its encoding, as in `--read encoding=cp1252` for Excel's CSV, or "
            "`--read encoding=utf-16` for its Unicode Text."
        )
    return text


def _parse(file: Location, options: CsvOptions) -> tuple[Layout, pa.Table]:
    """The rows of data, with every cell as text. Only an empty cell without quotes is null."""
    text = _decode(file, options.encoding)
    layout = find_layout(file.name, text, options)
    schema = pa.schema((str(number), pa.string()) for number in range(len(layout.first_row)))
    body = pa.py_buffer(text.encode()).slice(len("".join(layout.lines_above).encode()))
    uneven: list[Any] = []

    def on_uneven_row(row: Any) -> str:
        if row.text.replace(layout.delimiter, "").strip():
            uneven.append(row)
        return "error" if len(uneven) > options.skip_footer else "skip"

    # Only a single thread knows which row it is at.
    read = csv.ReadOptions(use_threads=False, block_size=_ROW_BYTES, column_names=schema.names)
    parse = csv.ParseOptions(
        delimiter=layout.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_uneven_row
    )
    convert = csv.ConvertOptions(
        column_types=schema, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
    )
    try:
        table = csv.read_csv(body, read, parse, convert) if body.size else schema.empty_table()
    except pa.ArrowInvalid as error:
        message = f"it cannot be parsed ({error}). A quote may be left open, or a row be past {_ROW_BYTES >> 20} MiB."
        raise _uneven(uneven[0], layout) if uneven else MetadataError(message) from None
    # A quote left open in the last column takes in the rest of the file, and the parser lets it.
    last = (table.columns[-1][-1].as_py() if table.num_rows else layout.first_row[-1]) or ""
    if "\n" in last and '"' not in text[-64:].rstrip("\r\n\0")[-2:]:
        raise MetadataError(f"the quote before {last[:40]!r} is never closed. Close it, or double it.")
    table = _without_blank_rows(file.name, table, options)
    # The parser has left out the footer's uneven rows already.
    length = max(0, table.num_rows + len(uneven) - options.skip_footer)
    if uneven and uneven[0].number <= length:
        raise _uneven(uneven[0], layout)
    return layout, table.slice(0, length)


def _uneven(row: Any, layout: Layout) -> MetadataError:
    return MetadataError(
        f"the row {row.text[:60]!r} has {row.actual_columns} cells, and the header {row.expected_columns} "
        f"(cut at {layout.delimiter!r}). Fix it, or name the delimiter with `--read delimiter=MARK`, the "
        "lines above the header with `--read skip_rows=N`, or the rows below it with `--read skip_footer=N`.",
        line=len(layout.lines_above) + row.number,
    )


def _is_filled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.not_equal(pc.utf8_trim_whitespace(cells), "").fill_null(False)


def _without_blank_rows(name: str, table: pa.Table, options: CsvOptions) -> pa.Table:
    if options.blank_rows == "keep":
        return table
    # In a single column, `""` is how a missing cell is told from a blank line.
    kept = functools.reduce(pc.or_, map(pc.is_valid if table.num_columns == 1 else _is_filled, table.columns))
    blanks = table.num_rows - pc.sum(kept, min_count=0).as_py()
    if blanks and options.blank_rows is None:
        warn(f"{name}: left out {counted(blanks, 'blank row')}. `--read blank_rows=keep` reads them as missing cells.")
    return table.filter(kept) if blanks else table


def _named(table: pa.Table, layout: Layout, options: CsvOptions) -> dict[str, pa.ChunkedArray]:
    names = [name.strip() if options.trim else name for name in layout.first_row]
    names = [""] * len(names) if options.header is False else names
    names = unescape(pa.array(names)).to_pylist() if options.escaped else names
    columns: dict[str, pa.ChunkedArray] = {}
    for number, (name, cells) in enumerate(zip(names, table.columns, strict=True)):
        if name in columns:
            raise MetadataError(
                f"more than one column is called {name!r}. Rename all but one. If line {layout.header_line} is not "
                "the header, pass `--read skip_rows=N` or `--read header=false`."
            )
        # A delimiter at the end of every row makes a column with no name and no cells.
        if name or options.header is False or pc.any(_is_filled(cells)).as_py():
            unnamed = f"column_{number}"
            columns[name or unnamed + "_" * (unnamed in names)] = cells
    return columns
