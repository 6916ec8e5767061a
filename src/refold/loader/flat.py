"""Columns of numbers and text as one memory-mapped array each, so that a batch is one indexing operation."""

from __future__ import annotations

import errno
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.field import Field
from refold.data.values import Array, Frames, box, dense, resolve
from refold.errors import DataError, listing, warn
from refold.loader.episodes import Episodes
from refold.loader.identity import SourceIdentity
from refold.storage.cache import Entry
from refold.utils.fingerprint import fingerprint

_LENGTHS = "lengths.json"
_WORTH_KEEPING_BYTES = 1 << 20
_MOST_TEXTS = 1 << 18
_TEXT_NUMBER = np.dtype(np.int32)


def can_be_flat(field: Field) -> bool:
    return (not field.is_picture and not field.is_ragged) if field.is_numeric else _is_text(field)


def _is_text(field: Field) -> bool:
    return field.dtype == "string" and not field.shape and not field.window


class FlatColumns:
    """They are kept in the cache for later runs if they can be, and otherwise in temporary files."""

    def __init__(self, episodes: Episodes, identity: SourceIdentity, root: Path) -> None:
        self._episodes, self._identity = episodes, identity
        self._entry = identity.entry(root / "columns", episodes.plan.listed, episodes.plan.schema.to_dict())
        self._lengths = (self._entry and self._entry.read_json(_LENGTHS)) or episodes.count_frames()
        episodes.starts = np.cumsum([0, *self._lengths])
        self._frames = int(episodes.starts[-1])

    def open(self, fields: Sequence[Field]) -> dict[str, Column]:
        """Those of `fields` that could be made flat. Any other is read from its episodes."""
        if not fields or not self._frames:
            return {}
        if self._entry and self._bytes(fields) > _WORTH_KEEPING_BYTES:
            try:
                return self._from_cache(self._entry, fields)
            except OSError as error:
                warn(
                    f"the cache in {self._entry.folder.parents[1]} cannot be written ({error.strerror}), so each start "
                    "reads the dataset's columns again. Set REFOLD_CACHE to a folder with room."
                )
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
        return self._frames * sum(_TEXT_NUMBER.itemsize if _is_text(f) else f.nominal_bytes for f in fields)

    def _from_cache(self, entry: Entry, fields: Sequence[Field]) -> dict[str, Column]:
        found = self._read(entry, fields)
        if len(found) < len(fields):
            self._identity.create(entry, listing(field.key for field in fields))
            entry.write_json(_LENGTHS, self._lengths)
            with entry.lock("columns"):  # The ranks of a job wait for the first.
                found = self._read(entry, fields)
                self._write(entry, [field for field in fields if field.key not in found])
            found = self._read(entry, fields)
        return found

    def _write(self, entry: Entry, fields: Sequence[Field]) -> None:
        if self._bytes(fields) > shutil.disk_usage(entry.folder).free // 2:
            raise OSError(errno.ENOSPC, "they would take over half of the free space")
        # Damage is for the batch that meets it to report.
        with suppress(DataError):
            with ExitStack() as files:
                writers = {f.key: _Writer(f, files.enter_context(entry.writing(_name(f)))) for f in fields}
                for episode in self._episodes.in_order() if fields else ():
                    for frames in episode.chunks(writers):
                        for key, values in episode.read(writers, frames).items():
                            writers[key].add(values)
                    writers = {key: writer for key, writer in writers.items() if len(writer.texts) <= _MOST_TEXTS}
            for writer in writers.values():
                entry.write_json(f"{_name(writer.field)}.json", {"texts": [*writer.texts], "absent": writer.absent})

    def _read(self, entry: Entry, fields: Sequence[Field]) -> dict[str, Column]:
        found: dict[str, Column] = {}
        for field in fields:
            notes, size = entry.read_json(f"{_name(field)}.json"), self._bytes([field])
            if notes and size and entry.has(_name(field), size):
                dtype = _TEXT_NUMBER if _is_text(field) else field.dtype
                shape = (self._frames, *field.window, *field.fixed_shape)
                values = np.asarray(np.memmap(entry.folder / _name(field), dtype, "r", shape=shape))
                is_plain = not _is_text(field) and not notes["absent"]
                found[field.key] = ArrayColumn(values) if is_plain else _Decoded(values, **notes)
        return found


def _name(field: Field) -> str:
    return fingerprint(field.key)


class _Writer:
    def __init__(self, field: Field, file: IO[bytes]) -> None:
        self.field, self._file, self._frames = field, file, 0
        self.texts: dict[str | None, int] = {}
        """Each with the number that stands for it."""
        self.absent: list[int] = []
        """The frames of numbers that have no value."""

    def add(self, values: Array) -> None:
        field = self.field
        if _is_text(field):
            numbers = [self.texts.setdefault(text, len(self.texts)) for text in values.tolist()]
            stacked = np.array(numbers, _TEXT_NUMBER)
        else:
            stacked = self._numbers(values)
        self._file.write(stacked.tobytes())
        self._frames += len(values)

    def _numbers(self, values: Array) -> Array:
        field = self.field
        if (stacked := dense(values, field)) is not None:
            return np.asarray(stacked, field.dtype)
        self.absent += [self._frames + number for number, cell in enumerate(values) if cell is None]
        blank = np.zeros(field.fixed_shape, field.dtype)
        return np.array([blank if cell is None else resolve(cell) for cell in values], field.dtype)


class _Decoded(Column):
    def __init__(self, values: Array, texts: Sequence[Any], absent: Sequence[int]) -> None:
        self._values, self._texts, self._absent = values, box(texts), np.array(absent, np.int64)
        self.frame_bytes = values[:1].nbytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        values = self._values.take(frames, axis=0)
        if len(self._texts):
            return self._texts.take(values)
        is_absent = self._absent.take(self._absent.searchsorted(frames), mode="clip") == frames
        if not is_absent.any():
            return values
        return box(None if gap else value for value, gap in zip(values, is_absent, strict=True))
