"""Tables: CSV, TSV and Parquet. A row is an episode of one frame, and pyarrow does the parsing."""

from __future__ import annotations

from typing import Any, ClassVar

from refold.data.dataset import Reader
from refold.errors import located, require
from refold.formats.base import FORMATS, Format, Writer, refuse_options
from refold.storage import Location


class _Table(Format):
    FALLBACK_RANK = 1
    suffixes: ClassVar[tuple[str, ...]]
    """The first is the one that we write."""

    def recognises(self, location: Location) -> bool:
        file = self._file(location)
        return file.name.lower().endswith(self.suffixes) and file.exists() and not file.is_folder()

    def _file(self, location: Location) -> Location:
        return location / f"data{self.suffixes[0]}" if location.is_folder() else location


class Csv(_Table):
    suffixes = (".csv", ".tsv", ".tab", ".txt")

    def reader(self, location: Location, **options: Any) -> Reader:
        require("pyarrow", "tables")
        from refold.formats.table.delimited import DelimitedFile
        from refold.formats.table.reader import TableReader

        with located(file=self._file(location)):
            return TableReader("csv", location, DelimitedFile(self._file(location), options))

    def writer(self) -> type[Writer]:
        require("pyarrow", "tables")
        from refold.formats.table.writer import CsvWriter

        return CsvWriter


class Parquet(_Table):
    suffixes = (".parquet", ".pq", ".parq")

    def reader(self, location: Location, **options: Any) -> Reader:
        require("pyarrow", "tables")
        from refold.formats.table.parquet import ParquetFile
        from refold.formats.table.reader import TableReader

        refuse_options("Parquet", options)
        with located(file=self._file(location)):
            return TableReader("parquet", location, ParquetFile(self._file(location)))

    def writer(self) -> type[Writer]:
        require("pyarrow", "tables")
        from refold.formats.table.writer import ParquetWriter

        return ParquetWriter


FORMATS.add("csv", Csv)
FORMATS.add("parquet", Parquet)
