"""Where each frame's bytes lie in a shard. One scan finds out, checking every record, and the answer is cached."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refold.data.values import Array
from refold.errors import warn
from refold.formats.rlds import example
from refold.formats.rlds.decode import RecordColumn
from refold.formats.rlds.example import BYTES, FLOATS, Feature
from refold.formats.rlds.layout import Leaf
from refold.storage import FileInfo, Location, as_location
from refold.storage.cache import cache_folder
from refold.utils.fingerprint import fingerprint

_VERSION = 1
ABSENT = -1


class ShardIndex(NamedTuple):
    lengths: Array
    """Frames in each record."""
    lists: Array
    """For each record and each of `slots`: the kind, start and size of the list, and its frames' start and step.

    A step below 0 says that the frames differ in size, and that their offsets are `offsets[-step - 1:]`.
    """
    offsets: Array
    is_seekable: Array
    """False for a record that must be read whole."""


def slots(leaves: Sequence[Leaf]) -> list[tuple[Leaf, str]]:
    return [(leaf, suffix) for leaf in leaves if leaf.storage.form != "opaque" for suffix in leaf.storage.suffixes]


def has_separate_frames(leaf: Leaf) -> bool:
    """Whether a frame is a run of bytes of its own, in a single list."""
    storage = leaf.storage
    return leaf.in_steps and storage.form != "opaque" and len(storage.suffixes) == 1 and 0 not in storage.shape


Scanned = tuple[int | None, memoryview, dict[str, RecordColumn], int]
"""A record's offset in its file if that is known, its bytes, its columns and its length."""


def cached_index(
    file: Location, info: FileInfo, leaves: Sequence[Leaf], count: int, scan: Callable[[int], Scanned]
) -> ShardIndex:
    layout = [(leaf.record_key, *leaf.storage) for leaf in leaves]
    path = cache_folder() / "index" / f"{fingerprint([_VERSION, str(file.resolve()), info, count, layout])}.npz"
    try:
        with np.load(path, allow_pickle=False) as stored:
            return ShardIndex(*(stored[name] for name in ShardIndex._fields))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        index = _build(leaves, count, scan)
    content = io.BytesIO()
    np.savez(content, **index._asdict())
    try:
        as_location(path).write(content.getvalue())
    except OSError as error:
        warn(f"the index cannot be kept in {path.parent} ({error.strerror}), so each start scans. Set REFOLD_CACHE.")
    return index


def _build(leaves: Sequence[Leaf], count: int, scan: Callable[[int], Scanned]) -> ShardIndex:
    places = slots(leaves)
    index = ShardIndex(
        np.zeros(count, np.int64), np.zeros((count, len(places), 5), np.int64), np.zeros(0), np.ones(count, bool)
    )
    offsets, used = [np.zeros(0, np.uint32)], 0
    for number in range(count):
        start, record, columns, index.lengths[number] = scan(number)
        features = [columns[leaf.key].features.get(suffix) for leaf, suffix in places]
        if start is None or not all(feature is None or _is_in_one_piece(feature) for feature in features):
            index.is_seekable[number] = False
            continue
        origin = _address(record) - start
        for entry, (leaf, _), feature in zip(index.lists[number], places, features, strict=True):
            entry[0] = ABSENT if feature is None else feature.kind or 0
            if feature is None or not feature.body or not len(body := memoryview(feature.body[0])):
                continue
            entry[1:3] = _address(body) - origin, len(body)
            if has_separate_frames(leaf) and index.lengths[number]:
                edges = _frame_edges(feature, body, int(index.lengths[number]))
                sizes = np.diff(edges)
                entry[3:] = entry[1] + edges[0], sizes[0]
                if (sizes != sizes[0]).any():
                    offsets.append((edges - edges[0]).astype(np.uint32))
                    entry[4], used = -used - 1, used + len(edges)
    return index._replace(offsets=np.concatenate(offsets))


def _is_in_one_piece(feature: Feature) -> bool:
    return len(feature.body) <= 1 and (feature.kind == BYTES or len(example.values_of(feature)) <= 1)


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def _frame_edges(feature: Feature, body: memoryview, length: int) -> Array:
    """Offsets in `body`. A string's frame includes its tag and length; a number's is the bare values."""
    if feature.kind == BYTES:
        ends = example.field_ends(body)
        return np.array([0, *ends[len(ends) // length - 1 :: len(ends) // length]])
    data = example.packed(feature)
    if feature.kind == FLOATS:
        edges = np.arange(length + 1) * (len(data) // length)
    else:
        edges = example.varint_offsets(data, example.count_varints(data) // length)
    result: Array = edges + (data.ctypes.data - _address(body))
    return result
