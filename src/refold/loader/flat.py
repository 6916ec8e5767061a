"""Columns of numbers and text as one memory-mapped array each, so that a batch is one indexing operation."""

from __future__ import annotations

import errno
import mmap
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from refold.data.column import Column, Reading
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, box, dense, resolve
from refold.errors import DataError, listing, overhear_warnings, warn
from refold.loader.cells import CELL_NUMBER, Cells, CellWriter
from refold.loader.episodes import ByEpisode, Episodes
from refold.loader.identity import SourceIdentity
from refold.storage.cache import Entry, cache_folder
from refold.utils.fingerprint import fingerprint

T = TypeVar("T")

_LENGTHS = "lengths.json"
_WORTH_KEEPING_BYTES = 1 << 20
_WORTH_MAPPING_BYTES = 1 << 18
"""Each map holds a file descriptor, and a mixture may have hundreds of small columns."""


_WIDEST_BYTES = 16 << 10
"""Wider frames, such as point clouds, are most of their dataset, and are worth a read each."""


def can_be_flat(field: Field) -> bool:
    if field.is_numeric:
        is_narrow = field.is_ragged or field.nominal_bytes <= _WIDEST_BYTES
        return is_narrow and not field.is_picture and not (field.is_ragged and field.window)
    return field.dtype == "string" and not field.shape and not field.window


def _has_cells(field: Field) -> bool:
    return field.is_ragged or not field.is_numeric


class FlatColumns:
    """They are kept in the cache for later runs if they can be, and otherwise in temporary files."""

    def __init__(self, episodes: Episodes, identity: SourceIdentity, cache: Path | None) -> None:
        self._episodes, self._identity = episodes, identity
        self._keeps_any_size = cache is not None or episodes.dataset.reader.is_remote
        root = (cache or cache_folder()) / "columns"
        self._entry = identity.entry(root, episodes.plan.listed, episodes.plan.schema.to_dict())
        if self._entry:
            self._entry.repeat_warnings()
        self._warnings: list[Warning] = []
        with overhear_warnings(self._warnings.append):
            self._lengths = (self._entry and self._entry.read_json(_LENGTHS)) or episodes.count_frames()
        episodes.starts = np.cumsum([0, *self._lengths])
        self._frames = int(episodes.starts[-1])

    def open(self, fields: Sequence[Field]) -> dict[str, Column]:
        """Empty if there is no place for them. Then they are read from their episodes."""
        try:
            return self._open(fields)
        except _SourceError as failure:
            raise failure.error from failure.error.__cause__

    def _open(self, fields: Sequence[Field]) -> dict[str, Column]:
        if self._entry and (self._keeps_any_size or self._bytes(fields) > _WORTH_KEEPING_BYTES):
            try:
                return self._from_cache(self._entry, fields)
            except OSError as error:
                warn(
                    f"the cache in {self._entry.folder.parents[1]} cannot be written ({error.strerror}), so each start "
                    "reads the dataset's columns again. Set REFOLD_CACHE to a folder with room."
                )
        if not fields:
            return {}
        try:
            with tempfile.TemporaryDirectory(prefix="refold-") as folder:  # A map outlives its file's name.
                entry = Entry(Path(folder), is_durable=False)
                self._write(entry, fields)
                return self._read(entry, fields)
        except OSError as error:
            warn(
                f"there is no place for a copy of {listing(field.key for field in fields)} ({error.strerror}), so "
                "loading is many times slower. Set REFOLD_CACHE or TMPDIR to a folder with room, or `select` fewer."
            )
            return {}

    def _bytes(self, fields: Sequence[Field]) -> int:
        return self._frames * sum(CELL_NUMBER.itemsize if _has_cells(f) else f.nominal_bytes for f in fields)

    def _from_cache(self, entry: Entry, fields: Sequence[Field]) -> dict[str, Column]:
        found = self._read(entry, fields)
        if len(found) == len(fields) and entry.read_json(_LENGTHS):
            return found
        self._identity.create(entry, "numbers and text")
        with entry.lock("columns"):  # The ranks of a job wait for the first.
            for warning in self._warnings:
                entry.keep_warning(warning)
            entry.write_json(_LENGTHS, self._lengths)
            found = self._read(entry, fields)
            if missing := [field for field in fields if field.key not in found]:
                with overhear_warnings(entry.keep_warning):
                    self._write(entry, missing)
                entry.add_keys(field.key for field in missing)
                found |= self._read(entry, missing)
        if len(found) < len(fields):
            raise OSError(errno.ENOENT, "it was cleared meanwhile")
        return found

    def _write(self, entry: Entry, fields: Sequence[Field]) -> None:
        if self._bytes(fields) > shutil.disk_usage(entry.folder).free // 2:
            raise OSError(errno.ENOSPC, "they would take over half of the free space")
        damaged, done = [], 0
        with ExitStack() as files:
            writers = {field.key: _Writer(field, entry, files) for field in fields}
            for episode, length in _from_source(self._episodes.in_order()):
                stop = done + length
                with suppress(DataError):  # It is for the batch that meets it to report.
                    for count, values in _from_source(_chunks(episode, [*writers])):
                        for key, writer in writers.items():
                            writer.add(values[key])
                        done += count
                if done < stop:
                    damaged += [done, stop]
                    for writer in writers.values():
                        writer.add_blanks(stop - done)
                    done = stop
            notes = {key: {**writer.finish(), "damaged": damaged} for key, writer in writers.items()}
        for field in fields:
            entry.write_json(f"{_name(field)}.json", notes[field.key])

    def _read(self, entry: Entry, fields: Sequence[Field]) -> dict[str, Column]:
        found: dict[str, Column] = {}
        for field in fields:
            if notes := entry.read_json(f"{_name(field)}.json"):
                sizes = {_name(field): self._bytes([field])}
                sizes |= {f"{_name(field)}.cells": notes["cells"]["size"]} if notes["cells"] else {}
                if all(entry.has(name, size) for name, size in sizes.items()):
                    files = [_contents(entry.folder / name, size) for name, size in sizes.items()]
                    found[field.key] = _Flat(ByEpisode(self._episodes, field), self._frames, files, notes)
        return found


class _SourceError(Exception):
    """Carries a failure to read past the code that deals with a failure to write."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def _from_source(items: Iterator[T]) -> Iterator[T]:
    try:
        yield from items
    except OSError as error:
        raise _SourceError(error) from error


def _chunks(episode: Episode | None, keys: Sequence[str]) -> Iterator[tuple[int, Mapping[str, Array]]]:
    if episode is not None:
        yield from ((len(frames), episode.read(keys, frames)) for frames in episode.chunks(keys))


def _name(field: Field) -> str:
    return fingerprint(field.key)


def _contents(path: Path, size: int) -> bytes | mmap.mmap:
    with path.open("rb") as file:
        return file.read() if size < _WORTH_MAPPING_BYTES else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _Writer:
    def __init__(self, field: Field, entry: Entry, files: ExitStack) -> None:
        self._field, self._frames = field, 0
        self._file = files.enter_context(entry.writing(_name(field)))
        self._cells = None
        if _has_cells(field):
            self._cells = CellWriter(field, files.enter_context(entry.writing(f"{_name(field)}.cells")))
        self._absent: list[int] = []
        """The frames of numbers that have no value."""

    def add(self, values: Array) -> None:
        self._file.write((self._cells.add(values) if self._cells else self._numbers(values)).tobytes())
        self._frames += len(values)

    def add_blanks(self, count: int) -> None:
        self._file.write(bytes(count * (CELL_NUMBER.itemsize if self._cells else self._field.nominal_bytes)))
        self._frames += count

    def _numbers(self, values: Array) -> Array:
        field = self._field
        if (stacked := dense(values, field)) is not None:
            return np.asarray(stacked, field.dtype)
        self._absent += [self._frames + number for number, cell in enumerate(values) if cell is None]
        blank = np.zeros(field.fixed_shape, field.dtype)
        return np.array([blank if cell is None else resolve(cell) for cell in values], field.dtype)

    def finish(self) -> dict[str, Any]:
        return {"absent": self._absent, "cells": self._cells and self._cells.finish()}


class _Flat(Column):
    """Gives what `source` gives, and leaves to it only the frames that are damaged."""

    def __init__(
        self, source: ByEpisode, length: int, files: Sequence[bytes | mmap.mmap], notes: Mapping[str, Any]
    ) -> None:
        field, (values, *cells) = source.field, (np.frombuffer(file, np.uint8) for file in files)
        self._source, self.frame_bytes = source, source.frame_bytes
        self._maps = [file for file in files if isinstance(file, mmap.mmap)]
        self._cells = Cells(field, cells[0], notes["cells"]["count"]) if cells else None
        shape = (length,) if cells else (length, *field.window, *field.fixed_shape)
        self._values = np.ndarray(shape, CELL_NUMBER if cells else field.dtype, values)
        self._absent = np.array(notes["absent"], np.int64)
        self._damaged = np.array(notes["damaged"], np.int64)
        """Where each run of damaged frames starts and stops."""

    def read(self, frames: Frames, reading: Reading) -> Array:
        if any(each.size() < len(each) for each in self._maps):  # Touching what is gone would end the process.
            warn(f"the cache's copy of {self._source.field.key!r} was cut short, so loading is slower until a restart.")
            return self._source.read(frames, reading)
        if len(self._damaged) and (self._damaged.searchsorted(frames, side="right") % 2).any():
            return self._source.read(frames, reading)
        values = self._values.take(frames, axis=0)
        if self._cells:
            return self._cells.take(values)
        if not len(self._absent):
            return values
        is_absent = self._absent.take(self._absent.searchsorted(frames), mode="clip") == frames
        if not is_absent.any():
            return values
        return box(None if gap else value for value, gap in zip(values, is_absent, strict=True))
