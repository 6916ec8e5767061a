"""Decode one chunk. None inflates past its declared shape, and no codec runs code."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from fastcrc import crc32

from refold.data.values import Array, box
from refold.errors import MetadataError

_MOST_TEXT_BYTES = 64 << 20
_COMPRESSORS = ("blosc", "zstd", "zlib", "gzip", "bz2", "lzma", "lz4")
_PICTURES = ("jpegxl", "jpeg2k", "jpeg", "jpeg8", "png", "webp")
_OTHERS = ("bytes", "transpose", "crc32c", "vlen-utf8", "vlen-bytes", "shuffle", "delta")


class Codec(NamedTuple):
    name: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any] | str) -> Codec:
        """From the metadata of either version."""
        given = {"name": given} if isinstance(given, str) else given
        full = str(given.get("id") or given["name"])
        name = re.sub(r"^(numcodecs\.)?(imagecodecs[_.])?", "", full)
        if name not in (*_COMPRESSORS, *_PICTURES, *_OTHERS):
            raise MetadataError(f"refold does not know its codec {full!r}. Store it again with Blosc or zstd.")
        return cls(name, given.get("configuration") or given)


def decode(data: Any, codecs: Sequence[Codec], shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """`codecs` are in the order in which they were applied. Damage raises ValueError or RuntimeError."""
    orders = [list(codec.options["order"]) for codec in codecs if codec.name == "transpose"]
    for order in orders:
        shape = [shape[axis] for axis in order]
    size = _MOST_TEXT_BYTES if dtype.hasobject else math.prod(shape) * dtype.itemsize
    for name, options in reversed(codecs):
        if name in _COMPRESSORS:
            data = _inflate(name, data, size + 64)  # A checksum may lie inside.
        elif name in _PICTURES:
            # The codecs drop axes of one, and refuse a buffer of another shape than the picture's.
            into = np.empty([side for side in shape if side > 1], dtype.newbyteorder("="))
            data, dtype = getattr(imagecodecs, f"{name}_decode")(data, out=into), into.dtype
        elif name == "crc32c":
            data, stated = bytes(data[:-4]), int.from_bytes(data[-4:], "little")
            if crc32.iscsi(data) != stated:
                raise ValueError("its checksum is wrong")
        elif name == "bytes" and not dtype.hasobject:
            dtype = dtype.newbyteorder(">" if options.get("endian") == "big" else "<")
        elif name == "shuffle":
            data = np.frombuffer(data, np.uint8).reshape(options.get("elementsize", 4), -1).T.tobytes()
        elif name == "delta":
            data = np.frombuffer(data, options.get("astype") or options["dtype"]).cumsum(dtype=options["dtype"])
        elif name.startswith("vlen"):
            data = _texts(bytes(data))
    values = (data if isinstance(data, np.ndarray) else np.frombuffer(data, dtype)).reshape(shape)
    for order in reversed(orders):
        values = values.transpose(np.argsort(order))
    return values


def _inflate(name: str, data: Any, most: int) -> Any:
    if name == "blosc" and (len(data) < 16 or int.from_bytes(data[12:16], "little") > len(data)):
        raise ValueError("it is cut short")
    if name in ("blosc", "lz4") and int.from_bytes(data[4:8] if name == "blosc" else data[:4], "little") > most:
        raise ValueError("it holds more than its shape")
    return getattr(imagecodecs, f"{name}_decode")(data, out=most, **({"header": True} if name == "lz4" else {}))


def _texts(data: bytes) -> Array:
    texts, position = [], 4
    for _ in range(min(int.from_bytes(data[:4], "little"), len(data) // 4)):
        stop = position + 4 + int.from_bytes(data[position : position + 4], "little")
        texts.append(data[position + 4 : stop])
        position = stop
    if position != len(data):
        raise ValueError("its texts do not fill it")
    return box(texts)
