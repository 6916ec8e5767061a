"""A source's episodes end to end, so that one number names any frame."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.splits import Span
from refold.data.values import Array, Frames, concatenate
from refold.errors import DataError, located
from refold.recipe.plan import Plan, Step
from refold.transforms.ops import Keep, scratch

_EPISODES_KEPT_OPEN = 64
_ROW = scratch("row of the block", dtype="int64").key


class Episodes:
    """As `plan` leaves them, which holds the steps that need a whole episode."""

    starts: Frames
    """The first frame of each episode, and then the number of frames. Set it from `count_frames`."""

    def __init__(self, dataset: Dataset, plan: Plan) -> None:
        self.dataset = dataset
        self.plan = Plan(plan.input, [_remembering(step) for step in plan.steps], plan.listed)
        self._chooses_frames = any(isinstance(op, Keep) for step in plan.steps for op in step.ops)
        self._takes_rows = dataset.reader.has_rows and plan.takes_rows
        self._span_starts = np.cumsum([0, *(span.episodes for span in dataset.spans)])
        self._episode = functools.lru_cache(_EPISODES_KEPT_OPEN if dataset.reader.can_seek else 2)(self._open)

    def close(self) -> None:
        self._episode.cache_clear()
        self.dataset.reader.close()

    def count_frames(self) -> list[int]:
        reader = self.dataset.reader
        stored = [int(length) for span in self.dataset.spans for length in reader.lengths(span)]
        if not self._chooses_frames:
            return stored
        if self._takes_rows:
            parts = (part for block in self._blocks() for part in self.dataset.attempt(block, self._kept_rows, False))
            return [count for _, counts in parts if isinstance(counts, list) for count in counts]
        return [0 if each is None else len(each) for each in reader.folder.each(self._open, range(len(stored)))]

    def _blocks(self) -> Iterator[Span]:
        return (block for span in self.dataset.spans for block in self.dataset.blocks(span, as_rows=True))

    def _kept_rows(self, block: Span, rows: Episode) -> list[int]:
        """1 for each row that stays, and 0 for the others."""
        kept = self.plan.run(rows.with_columns({**rows.columns, _ROW: ArrayColumn(np.arange(len(rows)))}))
        counts = np.zeros(len(rows), np.int64)
        if kept is not None:
            counts[Reading().get(kept.columns[_ROW], np.arange(len(kept)))] = 1
        return list(counts.tolist())

    def _open(self, position: int) -> Episode | None:
        number = int(self._span_starts.searchsorted(position, side="right")) - 1
        span = self.dataset.spans[number]
        stored = self.dataset.reader.seek(span.split, span.start + position - int(self._span_starts[number]))
        with located(**stored.place):
            return self.plan.run(stored.with_columns(stored.columns, self.dataset.schema))

    def position_of(self, frames: Frames) -> Frames:
        return self.starts.searchsorted(frames, side="right") - 1

    def __getitem__(self, position: int) -> Episode:
        episode, length = self._episode(position), int(self.starts[position + 1] - self.starts[position])
        if episode is None or len(episode) < length:
            place = {} if episode is None else episode.place
            raise DataError("it has fewer frames than when the loader was made. Run `refold check` on it.", **place)
        return episode if len(episode) == length else episode.take(np.arange(length))

    def in_order(self) -> Iterator[tuple[Episode | None, int]]:
        """All frames, with a table's rows many at a time. Each run has its length, and is None if it is damaged."""
        dataset, lengths = self.dataset, np.diff(self.starts)
        if self._takes_rows:
            blocks = list(self._blocks())
            counts = np.diff(self.starts[np.cumsum([0, *(block.episodes for block in blocks)])]).tolist()
            runs = (_unless_damaged(lambda block: self.plan.run(dataset.block(block)), block) for block in blocks)
            return zip(runs, counts, strict=True)
        positions = np.flatnonzero(lengths).tolist()
        episodes = dataset.reader.folder.each(functools.partial(_unless_damaged, self.__getitem__), positions)
        return zip(episodes, lengths[positions].tolist(), strict=True)


def _unless_damaged(read: Callable[[Any], Episode | None], which: Any) -> Episode | None:
    try:
        return read(which)
    except DataError:
        return None


class ByEpisode(Column):
    """Opens the episode of each frame that it is asked for."""

    def __init__(self, episodes: Episodes, field: Field) -> None:
        self.field, self._episodes = field, episodes
        self.frame_bytes = field.nominal_bytes
        self.has_steps = bool(episodes.plan.steps)
        self.is_random = any(step.is_random for step in episodes.plan.steps)

    def read(self, frames: Frames, reading: Reading) -> Array:
        positions, parts = self._episodes.position_of(frames), []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(positions)) + 1).tolist(), len(frames)]):
            position = int(positions[start])
            column = self._episodes[position].columns[self.field.key]
            parts.append(reading.get(column, frames[start:stop] - self._episodes.starts[position]))
        return concatenate(parts, self.field)


def _remembering(step: Step) -> Step:
    """The step, choosing each episode's frames only once. A full shuffle opens an episode for every picture."""

    def remembered(op: Keep) -> Keep:
        verdicts: dict[tuple[str, int], Any] = {}

        def verdict(episode: Episode) -> Any:
            place = episode.place["split"], episode.place["episode"]
            if place not in verdicts:
                kept = op.function(episode)
                verdicts[place] = bool(kept) if np.ndim(kept) == 0 else np.arange(len(episode), dtype=np.int32)[kept]
            return verdicts[place]

        return dataclasses.replace(op, function=verdict)

    return dataclasses.replace(step, ops=[remembered(op) if isinstance(op, Keep) else op for op in step.ops])
