"""Make a footer for a data file that has lost its own, or never got one.

lerobot writes each episode as a row group at once, and the footer only when it closes the file. Pages do not say which
column they belong to. But the columns come in order, and each begins with a dictionary page unless it holds booleans.
"""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product, takewhile
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from refold.errors import DataError
from refold.formats.lerobot import thrift
from refold.formats.lerobot.arrow import IMAGE, arrow_type, parquet
from refold.formats.lerobot.thrift import BINARY, I32, I64, LIST, STRUCT
from refold.storage import Location

_MAGIC = b"PAR1"
_CODECS = (1, 6, 0, 2)  # Snappy, which lerobot uses, then Zstandard, none and gzip.
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_VALUE_BYTES = {"INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8}
_DATA, _DATA_V2, _DICTIONARY = 5, 8, 7  # The fields of a page's header.
_BY_DICTIONARY = (2, 8)


class Recovered(NamedTuple):
    footer: Any
    cut_episode: int | None
    """The last episode, unless row groups end where episodes do. More of its rows may have followed."""


class _Page(NamedTuple):
    start: int
    stop: int
    size: int
    """Uncompressed."""
    values: int
    is_dictionary: bool
    uses_dictionary: bool


class _Leaf(NamedTuple):
    path: str
    type: str
    width: int | None
    """Values in a row. None where that varies."""


def declared_schema(features: Mapping[str, Any]) -> Any:
    """The columns as lerobot's recorder writes them. None if info.json does not tell."""
    with suppress(TypeError, ValueError, KeyError, pa.ArrowException):
        shapes = {key: tuple(feature["shape"]) for key, feature in features.items() if feature["dtype"] != "video"}
        return pa.schema(
            (key, IMAGE if (dtype := features[key]["dtype"]) == "image" else arrow_type(dtype, shape * (shape != (1,))))
            for key, shape in shapes.items()
        )
    return None


def recover(file: Location, schemas: Iterable[Any], features: Mapping[str, Any]) -> Recovered | None:
    """A footer for the whole row groups, by the first of these Arrow schemas under which they number their rows."""
    with file.open() as opened:
        pages = list(_pages(opened))
    for schema in schemas if pages else ():
        empty = io.BytesIO()
        pq.ParquetWriter(empty, schema).close()
        leaves = [_leaf(column, features) for column in _columns(pq.read_metadata(empty).schema)]
        groups = list(_groups(pages, leaves))
        empty.seek(len(_MAGIC))
        frame = thrift.read_struct(empty)
        # After a power cut, the last pages may be there in size alone.
        for codec, count in product(_CODECS, (len(groups), len(groups) - 1)):
            with suppress(DataError):
                if count > 0 and (found := _verified(file, _footer(frame, groups[:count], leaves, codec))):
                    return found
    return None


def _columns(schema: Any) -> Iterator[Any]:
    return map(schema.column, range(len(schema)))


def _leaf(column: Any, features: Mapping[str, Any]) -> _Leaf:
    width = None if column.max_repetition_level else 1
    with suppress(KeyError, TypeError, ValueError):
        feature = features[column.path.partition(".list.")[0]]
        if width is None and np.dtype(feature["dtype"]).kind in "biuf":
            width = int(math.prod(feature["shape"]))
    return _Leaf(column.path, column.physical_type, width)


def _pages(file: BinaryIO) -> Iterator[_Page]:
    size = file.seek(0, io.SEEK_END)
    start = file.seek(len(_MAGIC))
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        while header := thrift.read_struct(file):
            # Older writers put a column's description after its pages.
            if all(header.get(number, (0,))[0] == I32 for number in (1, 2, 3)):
                kind = {0: _DATA, 2: _DICTIONARY, 3: _DATA_V2}[header[1][1]]
                details, stop = header[kind][1], file.tell() + header[3][1]
                if not file.tell() <= stop <= size:
                    return
                uses_dictionary = kind != _DICTIONARY and details[4 if kind == _DATA_V2 else 2][1] in _BY_DICTIONARY
                yield _Page(start, stop, header[2][1], int(details[1][1]), kind == _DICTIONARY, uses_dictionary)
                file.seek(stop)
            start = file.tell()


def _groups(pages: Sequence[_Page], leaves: Sequence[_Leaf]) -> Iterator[tuple[int, list[Sequence[_Page]]]]:
    """Each whole row group: its number of rows, and the pages of each column."""
    paths = [leaf.path for leaf in leaves if leaf.type != "BOOLEAN"]
    if "episode_index" not in paths:
        return
    dictionaries = [position for position, page in enumerate(pages) if page.is_dictionary]
    position = 0
    for counter in dictionaries[paths.index("episode_index") :: len(paths)]:
        following = map(pages.__getitem__, range(counter + 1, len(pages)))
        rows = sum(page.values for page in takewhile(lambda page: page.uses_dictionary, following))
        chunks = []
        for leaf in leaves:
            if not (chunk := _chunk(pages, position, leaf, rows)):
                return
            chunks.append(chunk)
            position += len(chunk)
        yield rows, chunks


def _chunk(pages: Sequence[_Page], start: int, leaf: _Leaf, rows: int) -> Sequence[_Page]:
    """Nothing if the pages from `start` on are not this column's."""
    if start == len(pages) or (first := pages[start]).is_dictionary == (leaf.type == "BOOLEAN"):
        return ()
    if leaf.type in _VALUE_BYTES and first.size != first.values * _VALUE_BYTES[leaf.type]:
        return ()
    stop, values, wanted = start + first.is_dictionary, 0, math.inf if leaf.width is None else rows * leaf.width
    while stop < len(pages) and not pages[stop].is_dictionary and values < wanted:
        stop, values = stop + 1, values + pages[stop].values
    return pages[start:stop] if values == wanted or (leaf.width is None and values >= rows) else ()


def _footer(frame: thrift.Struct, groups: Sequence[Any], leaves: Sequence[_Leaf], codec: int) -> Any:
    """`frame` is the footer of a file with no rows. The numbers are those of parquet.thrift."""

    def column(leaf: _Leaf, pages: Sequence[_Page]) -> thrift.Struct:
        data = [page for page in pages if not page.is_dictionary]
        described = {
            1: (I32, _TYPES.index(leaf.type)),
            2: (LIST, (I32, [0])),
            3: (LIST, (BINARY, [leaf.path.encode()])),
            4: (I32, codec),
            5: (I64, sum(page.values for page in data)),
            6: (I64, sum(page.size for page in pages)),
            7: (I64, pages[-1].stop - pages[0].start),
            9: (I64, data[0].start if data else pages[0].stop),
            **({11: (I64, pages[0].start)} if pages[0].is_dictionary else {}),
        }
        return {2: (I64, 0), 3: (STRUCT, described)}

    def group(rows: int, chunks: Sequence[Sequence[_Page]]) -> thrift.Struct:
        size = sum(page.size for pages in chunks for page in pages)
        return {1: (LIST, (STRUCT, list(map(column, leaves, chunks)))), 2: (I64, size), 3: (I64, rows)}

    own = {3: (I64, sum(rows for rows, _ in groups)), 4: (LIST, (STRUCT, [group(*each) for each in groups]))}
    data = thrift.encode(STRUCT, {**frame, **own})
    return pq.read_metadata(io.BytesIO(_MAGIC + data + struct.pack("<I", len(data)) + _MAGIC))


def _verified(file: Location, footer: Any) -> Recovered | None:
    """Columns that were taken for others would not count the frames of each episode, nor the rows of the file."""
    with parquet(file, footer) as opened:
        names = [name for name in ("episode_index", "frame_index", "index") if name in opened.schema_arrow.names]
        table = opened.read([*names, opened.schema_arrow.names[-1]], use_threads=False)
    episodes, *counters = numbers = [table.column(position).to_numpy() for position in range(len(names))]
    if len(names) < 2 or not 0 < len(table) == footer.num_rows or any(own.dtype.kind != "i" for own in numbers):
        return None
    goes_on = np.diff(episodes) == 0
    if not all((np.diff(counter)[goes_on] == 1).all() for counter in counters):
        return None
    ends = np.cumsum([footer.row_group(number).num_rows for number in range(footer.num_row_groups)])
    is_aligned = np.array_equal(ends[:-1], np.flatnonzero(~goes_on) + 1)
    return Recovered(footer, None if is_aligned else int(episodes[-1]))
