"""One source as a flat list of samples, any of which can be read on its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from refold.data.column import Column, Reading
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, concatenate
from refold.errors import DataError, RefoldError, UsageError, located
from refold.recipe.plan import Plan, Step
from refold.transforms.ops import Keep

SampleSeed = Callable[[int], tuple[int, ...]]
Deliver = Callable[[Frames, Mapping[str, Array]], None]
_EPISODES_KEPT_OPEN = 64


class _Run(NamedTuple):
    """Samples of one episode that are read together."""

    episode: Episode
    frames: Frames
    reading: Reading


class SourceFrames:
    """The steps up to the last that looks across frames run on each episode. The rest run on many samples at once."""

    def __init__(self, dataset: Dataset, plan: Plan) -> None:
        batch = next((i for i, step in enumerate(plan.steps) if step.scope == "batch"), len(plan.steps))
        split = max((i + 1 for i, step in enumerate(plan.steps[:batch]) if step.scope != "frame"), default=0)
        self._dataset = dataset
        self._on_episodes = Plan(plan.input, [_remembering(step) for step in plan.steps[:split]])
        self._on_samples = Plan(self._on_episodes.schema, plan.steps[split:batch])
        self.on_batches = Plan(self._on_samples.schema, plan.steps[batch:])
        self._is_random_early = any(step.is_random for step in self._on_episodes.steps)
        self._on_episodes.check(dataset)
        for step in plan.steps if dataset.reader.has_rows else ():
            if step.scope == "window":
                raise UsageError(
                    "each row of a table is an episode of one frame, so it has no neighbours. Use RLDS or LeRobot.",
                    step=step.label,
                )
        dataset.check_files()
        self._span_starts = np.cumsum([0, *(span.episodes for span in dataset.spans)])
        self._starts = np.cumsum([0, *self._lengths()])
        self._episode = functools.lru_cache(_EPISODES_KEPT_OPEN if dataset.reader.can_seek else 2)(self._open)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def close(self) -> None:
        self._episode.cache_clear()
        self._dataset.reader.close()

    def _lengths(self) -> Iterator[int]:
        reader = self._dataset.reader
        stored = [length for span in self._dataset.spans for length in reader.lengths(span)]
        if not any(isinstance(op, Keep) for step in self._on_episodes.steps for op in step.ops):
            return iter(stored)
        episodes = reader.folder.each(self._open, range(len(stored)))
        return (0 if episode is None else len(episode) for episode in episodes)

    def _open(self, position: int) -> Episode | None:
        number = int(self._span_starts.searchsorted(position, side="right")) - 1
        span = self._dataset.spans[number]
        stored = self._dataset.reader.seek(span.split, span.start + position - int(self._span_starts[number]))
        with located(**stored.place):
            return self._on_episodes.run(stored.with_columns(stored.columns, self._dataset.schema))

    def read(self, indices: Frames, seed: SampleSeed | None, keys: Sequence[str], deliver: Deliver) -> None:
        """Hand over the values of these samples, a few at a time, with their positions among `indices`.

        `seed` takes such a position. Without it, random steps are in evaluation mode.
        """
        positions = self._starts.searchsorted(indices, side="right") - 1
        samples = _Samples(
            self._episode, positions.tolist(), indices - self._starts[positions], seed, self._is_random_early
        )
        schema = self._on_samples.input
        columns = {key: _Gathered(samples, field) for key, field in schema.items()}
        gathered = self._on_samples.run(Episode(schema, columns, len(indices)))
        assert gathered is not None
        for chunk in gathered.chunks(keys):
            try:
                deliver(chunk, gathered.read(keys, chunk, Reading(seed)))
            except RefoldError as error:
                if "episode" in error.place:
                    raise
                # Which sample it was shows only when they are read apart.
                for one in chunk[:, None]:
                    (run,) = samples.runs(one)
                    try:
                        deliver(one, gathered.read(keys, one, Reading(seed)))
                    except RefoldError as alone:
                        alone.place = {**run.episode.place, **alone.place}
                        # A step counts the samples as its frames, where a stored image knows its own number.
                        if alone.place.get("frame") in (None, one[0]):
                            alone.place["frame"] = int(run.frames[0])
                        raise alone from alone.__cause__
                raise


def _remembering(step: Step) -> Step:
    """The step, choosing each episode's frames only once. A full shuffle opens an episode for every sample."""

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


class _Samples:
    def __init__(
        self,
        open_episode: Callable[[int], Episode | None],
        episodes: Sequence[int],
        frames: Frames,
        seed: SampleSeed | None,
        is_random_early: bool,
    ) -> None:
        self._open_episode, self._episodes, self._frames = open_episode, episodes, frames
        self._seed = seed if is_random_early else None
        self._latest: tuple[Any, list[_Run]] = (None, [])

    def runs(self, chunk: Frames) -> list[_Run]:
        """The same for each key of a chunk, so that they share what they have in common."""
        if self._latest[0] is not chunk:
            first, stop = int(chunk[0]), int(chunk[-1]) + 1
            # A random step's parameters cover all the frames of one sample, so then each sample is read alone.
            cuts = [i for i in range(first + 1, stop) if self._seed or self._episodes[i] != self._episodes[i - 1]]
            self._latest = chunk, [self._run(start, end) for start, end in pairwise([first, *cuts, stop])]
        return self._latest[1]

    def _run(self, start: int, stop: int) -> _Run:
        episode = self._open_episode(self._episodes[start])
        if episode is None or self._frames[stop - 1] >= len(episode):
            place = {} if episode is None else episode.place
            raise DataError("it has fewer frames than when the loader was made. Run `refold check` on it.", **place)
        numbers = self._seed(start) if self._seed else ()
        return _Run(episode, self._frames[start:stop], Reading((lambda _: numbers) if numbers else None))


class _Gathered(Column):
    def __init__(self, samples: _Samples, field: Field) -> None:
        self._samples = samples
        self._field = field
        self.frame_bytes = field.nominal_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        key = self._field.key
        parts = [run.reading.get(run.episode.columns[key], run.frames) for run in self._samples.runs(frames)]
        return concatenate(parts, self._field)
