"""The groups, arrays and attributes of one file. No link is followed out of the dataset's folder."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from refold.data.values import Array
from refold.errors import DataError, RefoldError, located, warn
from refold.formats.recorded.arrays import StoredArray, Value, can_read
from refold.formats.recorded.base import RESTORE
from refold.formats.recorded.files import counting_order
from refold.storage import Location
from refold.storage.disk import OnDisk
from refold.utils import limits

_MOST_NODES = 100_000


@contextmanager
def reading(file: Location) -> Iterator[None]:
    """h5py tells of damage with several kinds of error. An OSError with a number is failing storage."""
    with located(file=file):
        try:
            yield
        except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
            if isinstance(error, RefoldError) or getattr(error, "errno", None):
                raise
            cause = str(error.args[0] if error.args else error)
            raise DataError(f"it is cut short or corrupt ({cause}). {RESTORE}", cause="undecodable") from None


class Tree:
    def __init__(self, folder: Location, name: str) -> None:
        self._folder, self.file = folder, folder / name
        self.linked: set[str] = set()
        """The other files that it has been found to need."""
        with reading(self.file):
            # Whole runs of chunks are read at once and kept, so HDF5's own cache would only double them.
            self.root = h5py.File(self.file.path if isinstance(self.file, OnDisk) else self.file.open(), rdcc_nbytes=0)
        self._identity = (str(self.file), self.file.info())

    def node(self, path: str, start: Any = None, depth: int = 0) -> Any:
        """None if nothing is there."""
        node = self.root if start is None else start.file if path.startswith("/") else start
        if depth > limits.NESTING_DEPTH:
            raise DataError(f"the links to {path!r} go in a circle. {RESTORE}")
        for name in (name for name in path.split("/") if name not in ("", ".")):
            link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
            if isinstance(link, h5py.ExternalLink):
                node = self.node(link.path, h5py.File(self._beside(node, link.filename, name)), depth + 1)
            elif isinstance(link, h5py.SoftLink):
                node = self.node(link.path, node, depth + 1)
            else:
                node = None if link is None else node[name]
            if node is None and link is not None:
                raise DataError(f"{path!r} is a link to nothing. Restore it, or pass `--read skip={path}`.")
        return node

    def _beside(self, node: Any, filename: str, name: str) -> Path:
        if isinstance(self._folder, OnDisk):
            target = (Path(node.file.filename).parent / filename).resolve()
            if (below := OnDisk(target).below(self._folder.resolve())) and target.is_file():
                self.linked.add(below)
                return target
        raise DataError(
            f"{name!r} refers to the file {filename!r}, which is not in the dataset's folder on this disk, and is not "
            f"followed. Copy its data into this file, or pass `--read skip={name}`."
        )

    def groups(self, pattern: str) -> list[str]:
        """The paths of the groups that a glob matches, in counting order."""
        paths = [""]
        for part in filter(None, pattern.split("/")):
            parents = ((path, self.node(path)) for path in paths)
            names = (f"{path}/{name}" for path, group in parents for name in group if fnmatchcase(name, part))
            paths = [path for path in names if isinstance(self.node(path), h5py.Group)]
        return sorted((path.lstrip("/") for path in paths), key=counting_order)

    def contents(self, path: str, skips: Any) -> Iterator[tuple[str, StoredArray | None, bool]]:
        """Each array and attribute below a group: its path there, None if it cannot be read, and if it is an array."""
        waiting, count = [("", self.node(path))], 0
        while waiting:
            prefix, node = waiting.pop()
            if (count := count + 1) > _MOST_NODES or prefix.count("/") > limits.NESTING_DEPTH:
                raise DataError(f"it is past the limit of {_MOST_NODES:,} arrays, or {limits.NESTING_DEPTH} levels.")
            for name in (name for name in node.attrs if not skips(prefix + name)):
                yield prefix + name, attribute(node, name), False
            if isinstance(node, h5py.Group):
                names = sorted((name for name in node if not skips(prefix + name)), key=counting_order, reverse=True)
                waiting += [(f"{prefix}{name}/", self.node(name, node)) for name in names]
            elif isinstance(node, h5py.Dataset):
                for member in node.dtype.names or [None]:
                    yield f"{prefix}{member or ''}".rstrip("/"), self._array(node, member), True

    def array(self, path: str) -> StoredArray | None:
        """An array, or a member of a compound one."""
        parent, _, name = path.rpartition("/")
        node = self.node(parent)
        if isinstance(node, h5py.Dataset):
            return self._array(node, name) if name in (node.dtype.names or ()) else None
        node = node and self.node(name, node)
        return self._array(node, None) if isinstance(node, h5py.Dataset) else None

    def _array(self, dataset: Any, member: str | None) -> StoredArray | None:
        dtype = dataset.dtype[member] if member else dataset.dtype
        if dataset.shape is None or h5py.check_ref_dtype(dtype.base) or dtype.base.names or not can_read(dtype.base):
            return None
        if dataset.external:
            raise DataError(f"{dataset.name!r} keeps its values in a raw file, which is not followed. Copy them in.")
        for source in dataset.virtual_sources() if dataset.is_virtual else ():
            other = (
                dataset.file
                if source.file_name == "."
                else h5py.File(self._beside(dataset, source.file_name, dataset.name))
            )
            inner = self.node(source.dset_name, other)
            if not isinstance(inner, h5py.Dataset) or inner.is_virtual or inner.external:
                raise DataError(f"{dataset.name!r} is made of {source.dset_name!r}, which is no plain array. {RESTORE}")
        return _Array(dataset, member, self.file, self._identity)


def attribute(node: Any, name: str) -> StoredArray | None:
    try:
        value = node.attrs[name]
    except (OSError, TypeError):  # A type that numpy lacks.
        return None
    dtype = np.asarray(value).dtype
    is_reference = isinstance(value, h5py.Reference) or h5py.check_ref_dtype(dtype)
    return None if isinstance(value, h5py.Empty) or is_reference or dtype.names or not can_read(dtype) else Value(value)


class _Array(StoredArray):
    def __init__(self, dataset: Any, member: str | None, file: Location, identity: Any) -> None:
        self._dataset, self._member, self._file = dataset, member, file
        dtype = dataset.dtype[member] if member else dataset.dtype
        self.shape, self.dtype = dataset.shape + dtype.shape, dtype.base
        self.identity = (identity, os.getpid(), dataset.file.filename, dataset.name, member)
        self._is_checked = False
        if chunks := dataset.chunks:
            if math.prod(chunks) * dataset.dtype.itemsize > limits.RECORD_BYTES:
                raise DataError(f"a chunk of {dataset.name!r} is past the limit of {limits.RECORD_BYTES >> 30} GiB.")
            self.rows_together = chunks[0]

    def read(self, start: int, stop: int) -> Array:
        with reading(self._file):
            if not self._is_checked:
                self._is_checked = True
                self._warn_if_unwritten()
            source = self._dataset.fields(self._member) if self._member else self._dataset
            if self._dataset.shape:
                return np.asarray(source[start:stop])
            values = np.empty(self.shape, self.dtype)
            values[()] = source[()]
            return values

    def _warn_if_unwritten(self) -> None:
        dataset = self._dataset
        if dataset.chunks:
            chunks = math.prod(-(-side // chunk) for side, chunk in zip(dataset.shape, dataset.chunks, strict=True))
            is_whole = dataset.id.get_num_chunks() >= chunks
        else:
            is_whole = dataset.is_virtual or not dataset.size or dataset.id.get_storage_size() > 0
        if not is_whole:
            warn(f"{self._file}: some of {dataset.name} was never written, and reads as {dataset.fillvalue}.")
