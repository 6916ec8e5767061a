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
from refold.errors import MetadataError, UsageError, suggest, warn
from refold.formats.table.arrow import plain_type
from refold.formats.table.layout import CsvOptions, find_layout, wrong_encoding
from refold.formats.table.notation import Typing, truth_spellings
from refold.formats.table.reader import TableFile, can_spread
from refold.formats.table.spreadsheet import looks_escaped, unescape
from refold.storage import Location
from refold.transforms.options import parse_options

_ROW_BYTES = 16 << 20
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


class DelimitedFile(TableFile):
    def __init__(self, file: Location, given: Mapping[str, Any]) -> None:
        super().__init__(file)
        options = parse_options(CsvOptions, given)
        if options.decimal is not None and options.decimal == options.thousands:
            raise UsageError("`decimal` and `thousands` name the same mark. Change one.")
        self._layout = find_layout(file, options, is_ours=self.recorded is not None)
        is_padded = any(cell != cell.strip() for cell in self._layout.first_row) and self.recorded is None
        guessed = {"trim": is_padded or None} if self.recorded is None else {"escaped": True, "blank_rows": "keep"}
        self._options = options.model_copy(update={k: v for k, v in guessed.items() if getattr(options, k) is None})
        columns = self._named(self._parse())
        for name in options.text:
            if name not in columns:
                raise UsageError(f"`text` names {name!r}, which is no column. {suggest(name, columns)}")
        self.notes = {}
        self._table = pa.table(self._typed(columns))
        self.schema, self.length = self._table.schema, self._table.num_rows
        if self.recorded is None and options.header is None:
            self._check_header()

    def cells(self, name: str, start: int, stop: int) -> pa.ChunkedArray:
        return self._table[name].slice(start, stop - start)

    def _parse(self) -> pa.Table:
        """Every cell as text, the header's too. Only an empty cell without quotes is null."""
        layout, options = self._layout, self._options
        names = [str(number) for number in range(layout.width)]
        uneven: list[Any] = []

        def on_uneven_row(row: Any) -> str:
            is_header = row.number == layout.skipped_lines + 1 and layout.width > len(layout.first_row)
            if row.text.replace(layout.delimiter, "").strip() and not is_header:
                uneven.append(row)
            return "error" if len(uneven) > options.skip_footer else "skip"

        try:
            with self.file.open() as stream:
                table = csv.read_csv(
                    stream,
                    # Only a single thread knows which row it is at.
                    csv.ReadOptions(
                        use_threads=False,
                        block_size=_ROW_BYTES,
                        skip_rows=layout.skipped_lines,
                        column_names=names,
                        encoding=options.encoding,
                    ),
                    csv.ParseOptions(
                        delimiter=layout.delimiter,
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=on_uneven_row,
                    ),
                    csv.ConvertOptions(
                        column_types=dict.fromkeys(names, pa.string()),
                        null_values=[""],
                        strings_can_be_null=True,
                        quoted_strings_can_be_null=False,
                    ),
                )
        except (pa.ArrowInvalid, UnicodeError) as error:
            if uneven:
                raise self._uneven(uneven[0]) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise wrong_encoding(options.encoding) from None
            raise MetadataError(
                f"it cannot be parsed ({error}). A quote may be left open, or a row be past {_ROW_BYTES >> 20} MiB."
            ) from None
        if layout.width > len(layout.first_row):
            table = pa.concat_tables([pa.table([[name] for name in (*layout.first_row, "")], names), table])
        self._check_quotes(table)
        return self._without_padding(table, uneven)

    def _uneven(self, row: Any) -> MetadataError:
        return MetadataError(
            f"the row {row.text[:60]!r} has {row.actual_columns} cells, and the header {row.expected_columns} "
            f"(cut at {self._layout.delimiter!r}). Fix it, or name the delimiter with `--read delimiter=MARK`, the "
            "lines above the header with `--read skip_rows=N`, or the rows below it with `--read skip_footer=N`.",
            line=row.number,
        )

    def _check_quotes(self, table: pa.Table) -> None:
        """A quote left open in the last column takes in the rest of the file, and the parser lets it."""
        last = table.columns[-1][-1].as_py() or ""
        size = (self.file.info() or (0,))[0]
        if "\n" in last and b'"' not in self.file.read(max(0, size - 64)).rstrip(b"\r\n\0")[-2:]:
            raise MetadataError(f"the quote before {last[:40]!r} is never closed. Close it, or double it.")

    def _without_padding(self, table: pa.Table, uneven: list[Any]) -> pa.Table:
        """Without blank rows and the footer, of which `uneven` has the rows that the parser left out."""
        options = self._options
        if options.blank_rows != "keep":
            # In a single column, `""` is how a missing cell is told from a blank line.
            is_single = table.num_columns == 1
            filled = (pc.is_valid(c) if is_single else pc.not_equal(pc.utf8_trim_whitespace(c), "") for c in table)
            kept = functools.reduce(pc.or_, (cells.fill_null(False) for cells in filled))
            blanks = table.num_rows - pc.sum(kept).as_py()
            if blanks and options.blank_rows is None:
                warn(
                    f"{self.file.name}: left out {blanks:,} blank row{'s' * (blanks > 1)}. "
                    "`--read blank_rows=keep` reads them as missing cells."
                )
            rows_before, table = table.num_rows, table.filter(kept) if blanks else table
        else:
            rows_before, blanks = table.num_rows, 0
        last_line = self._layout.skipped_lines + rows_before + len(uneven)
        if uneven and uneven[0].number <= last_line - options.skip_footer - blanks:
            raise self._uneven(uneven[0])
        return table.slice(0, max(1, table.num_rows - options.skip_footer + len(uneven)))

    def _named(self, table: pa.Table) -> dict[str, pa.ChunkedArray]:
        has_header = self._options.header is not False
        header = pa.array([(cells[0].as_py() or "") * has_header for cells in table.columns])
        header = pc.utf8_trim_whitespace(header) if self._options.trim else header
        names = (unescape(header) if self._options.escaped else header).to_pylist()
        columns: dict[str, pa.ChunkedArray] = {}
        for number, (name, cells) in enumerate(zip(names, table.slice(has_header).columns, strict=True)):
            if name in columns:
                raise MetadataError(
                    f"more than one column is called {name!r}. Rename all but one. If line "
                    f"{self._layout.skipped_lines + 1} is not the header, pass `--read skip_rows=N` or "
                    "`--read header=false`."
                )
            # A delimiter at the end of every row makes a column with no name and no cells.
            if name or not has_header or pc.any(pc.not_equal(pc.utf8_trim_whitespace(cells), "")).as_py():
                unnamed = f"column_{number}"
                columns[name or unnamed + "_" * (unnamed in names)] = cells
        return columns

    def _typed(self, columns: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
        recorded = {
            name: plain_type(field.replace(shape=()))
            for field in (self.recorded or {}).values()
            for name in (element_names(field) if can_spread(field) else ())
        }
        unknown = {name: cells for name, cells in columns.items() if name not in recorded}
        typing = Typing(self.file.name, unknown, self._options, self._layout.delimiter)
        typed = typing.columns()
        typed.update((name, _cast(name, columns[name], recorded[name])) for name in columns if name in recorded)
        truths = (name for name in columns if name in recorded and recorded[name] == pa.bool_())
        self.notes = typing.notes | {name: note for name in truths if (note := truth_spellings(columns[name]))}
        for name in (name for name in columns if typed[name].type == pa.string()):
            if self._options.escaped:
                typed[name] = unescape(typed[name])
            elif self._options.escaped is None and looks_escaped(typed[name]):
                warn(
                    f"{self.file.name}: cells of {name!r} start with an apostrophe that may only keep a spreadsheet "
                    "from running them. `--read escaped=true` takes it off."
                )
        return {name: typed[name] for name in columns}

    def _check_header(self) -> None:
        """A header of numbers above columns of numbers is more likely the first row of data."""
        numeric = [column.name for column in self.schema if column.type in (pa.int64(), pa.float64())]
        if not numeric or not all(_NUMBER.fullmatch(name) for name in numeric):
            return
        numbers = [int(name) for name in numeric if name.isdecimal()]
        are_years = numbers == sorted(numbers) and all(1800 <= number <= 2200 for number in numbers)
        are_positions = numbers in ([*range(len(numbers))], [*range(1, max(2, len(numbers)) + 1)])
        if len(numbers) < len(numeric) or not (are_years or are_positions):
            raise MetadataError(
                f"the header holds numbers, such as {numeric[0]}, so it may be data. Pass `--read header=false` if "
                "it is, `--read header=true` if it is not, or name the delimiter with `--read delimiter=MARK`.",
                line=self._layout.skipped_lines + 1,
            )
        if len(numbers) < 3:
            warn(f"{self.file.name}: took {numeric[0]} for a column's name. If it is data, pass `--read header=false`.")


def _cast(name: str, cells: pa.ChunkedArray, recorded: pa.DataType) -> pa.ChunkedArray:
    try:
        return (cells.cast(pa.float32()) if recorded == pa.float16() else cells).cast(recorded)
    except pa.ArrowInvalid as error:
        raise MetadataError(
            f"refold.json says that it holds {recorded}, and it does not ({error}). Fix the cell, or copy the file "
            "elsewhere to read it as it now is.",
            field=name,
        ) from None
