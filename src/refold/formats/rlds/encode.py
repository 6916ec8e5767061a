"""Columns as a record's lists."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.field import Field, describe_shape, shape_fits
from refold.data.values import Array, is_boxed, resolve
from refold.errors import DataError
from refold.formats.rlds.example import FLOATS, Feature, encode_varints, make_feature
from refold.formats.rlds.layout import Leaf, LeafStorage
from refold.media.codecs import Bytes, encode_images

Pieces = dict[str, list[Bytes]]
"""By suffix: strings, or runs of packed numbers. Those of consecutive frames simply follow each other."""


def encode_frames(values: Array, field: Field, leaf: Leaf) -> Pieces:
    storage = leaf.storage
    items: Any = values
    lengths = []
    for _ in storage.lists:
        rows = [_present(row) for row in items]
        lengths.append(encode_varints(np.array([len(row) for row in rows])))
        items = [item for row in rows for item in row]
    # Outside the steps, the outermost length is not stored: it is that of the next level.
    lengths = lengths[len(lengths) - storage.ragged_levels :]
    pieces: Pieces = {}
    for stream, encoded in _encode_items(items, field, storage).items():
        pieces[storage.values_suffix(stream)] = encoded
        pieces.update(zip(storage.lengths_suffixes(stream), ([counts] for counts in lengths), strict=True))
    return pieces


def join(chunks: Iterable[Pieces], leaf: Leaf) -> Mapping[str, Feature]:
    joined: Pieces = {suffix: [] for suffix in leaf.storage.suffixes}
    for chunk in chunks:
        for suffix, pieces in chunk.items():
            joined[suffix] += pieces
    return {suffix: make_feature(kind, joined[suffix]) for suffix, kind in leaf.storage.suffixes.items()}


def _present(element: Any) -> Any:
    if element is None:
        raise DataError("it has no value here, and RLDS needs one. Drop the field, or filter the episode out.")
    return resolve(element)


def _encode_items(items: Sequence[Any] | Array, field: Field, storage: LeafStorage) -> Pieces:
    if storage.form == "image":
        return {"": encode_images(items, field)}
    if storage.dtype == "string":
        texts = (text for item in items for text in np.asarray(_present(item), object).flat)
        return {"": [str(text).encode(errors="surrogateescape") for text in texts]}
    if storage.form == "plain" and isinstance(items, np.ndarray) and not is_boxed(items):
        return {"": [_pack(items, storage)]}
    arrays = [np.asarray(_present(item), storage.dtype) for item in items]
    for array in arrays:
        if not shape_fits(array.shape, storage.shape):
            raise DataError(f"it is {describe_shape(array.shape)}, but should be {describe_shape(storage.shape)}.")
    if storage.form == "plain":
        return {"": [_pack(array, storage) for array in arrays]}
    blobs: list[Bytes] = [zlib.compress(a.tobytes()) if storage.form == "zlib" else a.tobytes() for a in arrays]
    if storage.has_shape_stream:
        return {"/value": blobs, "/shape": [encode_varints(np.array([array.shape for array in arrays]))]}
    return {"": blobs}


def _pack(numbers: Array, storage: LeafStorage) -> bytes:
    return numbers.astype("<f4", copy=False).tobytes() if storage.streams[""] == FLOATS else encode_varints(numbers)
