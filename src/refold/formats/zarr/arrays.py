"""One Zarr array, of either version."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from refold.data.values import Array
from refold.errors import DataError, MetadataError, RefoldError, located
from refold.formats.recorded.arrays import StoredArray
from refold.formats.zarr.chunks import Codec, decode
from refold.formats.zarr.store import Store
from refold.utils import limits

_ABSENT = 2**64 - 1


class ZarrArray(StoredArray):
    def __init__(self, store: Store, path: str, about: Mapping[str, Any], fills: bool) -> None:
        self._store, self._path, self._fills = store, path, fills
        self._shard: Sequence[int] | None = None
        with located(file=store.location, field=path):
            try:
                self.shape = tuple(map(int, about["shape"]))
                self._fill = about.get("fill_value") or 0
                (self._from_version_2 if about["zarr_format"] == 2 else self._from_version_3)(about)
                if (
                    len(self._chunk) != len(self.shape)
                    or min(self._chunk, default=1) < 1
                    or min(self.shape, default=0) < 0
                ):
                    raise ValueError("its chunks do not fit its shape")
            except RefoldError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise MetadataError(f"its metadata is not as Zarr writes it ({error!r}). Restore it.") from None
            if math.prod(self._chunk) * self.dtype.itemsize > limits.RECORD_BYTES:
                raise MetadataError(f"a chunk of it is past the limit of {limits.RECORD_BYTES >> 30} GiB.")
        self.rows_together, self.identity = (*self._chunk, 1)[0], object()

    def _from_version_2(self, about: Mapping[str, Any]) -> None:
        self.dtype, self._chunk = np.dtype(about["dtype"]), tuple(map(int, about["chunks"]))
        self._key = "", about.get("dimension_separator") or "."
        turned = {"name": "transpose", "configuration": {"order": range(len(self.shape))[::-1]}}
        steps = [turned if about.get("order") == "F" else None, *(about.get("filters") or ()), about.get("compressor")]
        self._codecs = [Codec.of(step) for step in steps if step]

    def _from_version_3(self, about: Mapping[str, Any]) -> None:
        dtype = about["data_type"]
        name, size = (dtype, 0) if isinstance(dtype, str) else (dtype["name"], dtype["configuration"]["length_bytes"])
        named = {"string": "O", "variable_length_bytes": "O", "fixed_length_utf32": f"U{size // 4}"}
        self.dtype = np.dtype({**named, "null_terminated_bytes": f"S{size}"}.get(name, name))
        self._chunk = tuple(map(int, about["chunk_grid"]["configuration"]["chunk_shape"]))
        is_default = about["chunk_key_encoding"]["name"] == "default"
        separator = about["chunk_key_encoding"].get("configuration", {}).get("separator", "/" if is_default else ".")
        self._key, codecs = ("c" if is_default else "", separator), about["codecs"]
        if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
            sharding, outer = codecs[0]["configuration"], self._chunk
            self._chunk, codecs = tuple(map(int, sharding["chunk_shape"])), sharding["codecs"]
            self._shard = [whole // max(1, part) for whole, part in zip(outer, self._chunk, strict=True)]
            self._index_codecs = [Codec.of(codec) for codec in sharding["index_codecs"]]
            self._is_index_first = sharding.get("index_location") == "start"
        self._codecs = [Codec.of(codec) for codec in codecs]

    def read(self, start: int, stop: int) -> Array:
        if not self.shape:
            return self._decoded(())
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        lows, highs = (start, *(0 for _ in self.shape[1:])), (stop, *self.shape[1:])
        grid = (range(low // side, -(-high // side)) for low, high, side in zip(lows, highs, self._chunk, strict=True))
        for numbers in product(*grid):
            into, taken = [], []
            for number, side, low, high in zip(numbers, self._chunk, lows, highs, strict=True):
                first, last = max(low, number * side), min(high, (number + 1) * side)
                into.append(slice(first - low, last - low))
                taken.append(slice(first - number * side, last - number * side))
            values[tuple(into)] = self._decoded(numbers)[tuple(taken)]
        return values

    def _name(self, numbers: Sequence[int]) -> str:
        prefix, separator = self._key
        return f"{self._path}/{separator.join(filter(None, [prefix, *map(str, numbers)])) or 0}"

    def _decoded(self, numbers: Sequence[int]) -> Array:
        outer, inner = np.divmod(numbers, self._shard) if self._shard else (numbers, None)
        name = self._name(list(outer))
        try:
            data = None
            if name in self._store.files:
                data = self._store.read(name) if inner is None else self._from_shard(name, tuple(inner))
            if data is not None:
                return decode(data, self._codecs, self._chunk, self.dtype)
            if self._fills:
                return np.full(self._chunk, self._fill or ("" if self.dtype.kind in "OSU" else 0), self.dtype)
        except RefoldError:
            raise
        except (ValueError, RuntimeError, LookupError, TypeError) as error:
            raise DataError(f"the chunk {name} is corrupt ({error}). Restore it.", cause="undecodable") from None
        raise DataError(
            f"the chunk {name} is missing{' a part' * (name in self._store.files)}. Restore it. Zarr also leaves out "
            f"a chunk whose every value is {self._fill}: if you are sure of that, pass `--read missing_chunks=fill`."
        )

    def _from_shard(self, name: str, inner: tuple[int, ...]) -> bytes | None:
        assert self._shard
        size = 16 * math.prod(self._shard) + 4 * sum(codec.name == "crc32c" for codec in self._index_codecs)
        start = 0 if self._is_index_first else max(0, self._store.files[name].size - size)
        index = decode(self._store.read(name, start, size), self._index_codecs, (*self._shard, 2), np.dtype("<u8"))
        offset, length = index[inner].tolist()
        return None if offset == _ABSENT else self._store.read(name, offset, length)
