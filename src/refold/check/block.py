"""What a check learns from one block: an episode, or many rows of a table, as `prepare` leaves it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from refold.check.findings import Finding, Fix
from refold.check.values import read_all
from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field
from refold.data.splits import Span
from refold.data.values import Array, Frames
from refold.errors import DataError
from refold.storage import Location

T = TypeVar("T")
_SOURCE_FRAME = f"{SCRATCH_PREFIX}frame in the source"


def with_source_frames(episode: Episode) -> Episode:
    """Number the frames, so that a finding can name them as the source does after a step has dropped some."""
    return episode.with_columns({**episode.columns, _SOURCE_FRAME: ArrayColumn(np.arange(len(episode)))})


def source_frames_of(episode: Episode) -> Frames:
    return read_all(episode, _SOURCE_FRAME)


class BlockResult:
    """One thread fills it in. It keeps nothing of the episode itself, which may be large."""

    def __init__(self, span: Span, is_table: bool, folder: Location) -> None:
        self.span, self.is_table, self._folder = span, is_table, folder
        self.source_frames: Frames = np.zeros(0, np.int64)
        """The source's number for each frame that `prepare` leaves."""
        self.frames_in = 0
        """Before `prepare`."""
        self.findings: list[Finding] = []
        self.failed = False
        """Something in it could not be read."""
        self.numbers: dict[str, Array] = {}
        """The low-dimensional fields of numbers, as float64 with a row for each frame."""
        self.stored_numbers: dict[str, Array] = {}
        """The same before `prepare`."""
        self.words: dict[str, list[str]] = {}
        """Each field's texts and class names: once for each episode or row that has them."""
        self.measurements: list[Any] = []
        """One for each monitor of the recipe."""
        self.content = hashlib.blake2b(digest_size=8)
        """Takes in whatever two copies of an episode would share."""
        self.digests: Array = np.zeros(0, np.uint64)
        """One for each episode or row that is worth comparing."""
        self.is_kept = False
        """The whole recipe keeps it."""
        self.pictures = self.decoded = 0

    def locate(self, frames: Frames, source_frames: Frames | None = None) -> tuple[Frames, Frames]:
        """The source's episode and frame for these of the block's. A table's rows have the frame -1."""
        numbers = (self.source_frames if source_frames is None else source_frames)[frames]
        if self.is_table:
            return self.span.start + numbers, np.full_like(numbers, -1)
        return np.full_like(numbers, self.span.start), numbers

    def to_count(self, words: list[T]) -> list[T]:
        """A word counts once for an episode, but in a table for every row."""
        return words if self.is_table else list(dict.fromkeys(words))

    def report(
        self, code: str, field: Field | None, message: str, frames: Any = None, fix: Fix | None = None, **more: Any
    ) -> None:
        """`frames` are one or more of the block's, or None for all of it."""
        episodes, frame = [self.span.start], None
        if frames is not None:
            numbers, places = self.locate(np.atleast_1d(frames))
            episodes = np.unique(numbers).tolist()
            frame = None if places[0] < 0 or (field and field.per_episode) else int(places[0])
        split, key = self.span.split, field.key if field else None
        self.findings.append(Finding(code, message, split, episodes[0], key, frame, fix, {split: episodes}, **more))

    @contextmanager
    def catch_damage(self, *, can_filter: bool = True, **place: Any) -> Iterator[None]:
        """Turn damage into a finding, and go on. One cause that spoils many fields is told once."""
        try:
            yield
        except (DataError, OSError) as cause:
            if self._folder.is_remote and not isinstance(cause, DataError | FileNotFoundError):
                raise  # A failing network or key says nothing about the data.
            error = cause if isinstance(cause, DataError) else DataError(f"{cause}.")
            error.place = {"split": self.span.split, "episode": self.span.start, **place, **error.place}
            if "file" in error.place:
                error.place["file"] = str(error.place["file"]).removeprefix(f"{self._folder}/")
            self.failed = True
            finding = Finding.of_error(error, can_filter=can_filter)
            if not any(dataclasses.replace(earlier, field=finding.field) == finding for earlier in self.findings):
                self.findings.append(finding)
