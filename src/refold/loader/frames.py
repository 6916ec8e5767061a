"""One source as a flat list of samples, any of which can be read on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from refold.data.column import Column, Reading
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, concatenate
from refold.errors import RefoldError, UsageError
from refold.loader.caching import ancestry, with_cached_pictures
from refold.loader.episodes import ByEpisode, Episodes
from refold.loader.flat import FlatColumns, can_be_flat
from refold.loader.identity import Cache, SourceIdentity
from refold.loader.pictures import CachedPictures
from refold.recipe.plan import Plan, Step
from refold.transforms.across_frames import IS_SAMPLE, FromColumns, OtherFrames
from refold.transforms.ops import Compute, Computed, Move

SampleSeed = Callable[[int], tuple[int, ...]]
Deliver = Callable[[Frames, Mapping[str, Array]], None]

_CHUNK_BYTES = 16 << 20
_CHUNK_FRAMES = 1 << 20


class SourceFrames:
    """The steps up to the last that needs a whole episode run on each. The rest see all episodes end to end."""

    def __init__(self, dataset: Dataset, plan: Plan, cache: Cache | None, name: str) -> None:
        batch = next((i for i, step in enumerate(plan.steps) if step.scope == "batch"), len(plan.steps))
        split = max((i + 1 for i, step in enumerate(plan.steps[:batch]) if _needs_one_episode(step)), default=0)
        self._listed, self._cache, self._name = plan.listed, cache, name
        self.episodes = Episodes(dataset, Plan(plan.input, plan.steps[:split], plan.listed[:split]))
        self._on_frames = Plan(self.episodes.plan.schema, plan.steps[split:batch])
        self.on_batches = Plan(self._on_frames.schema, plan.steps[batch:])
        plan.check(dataset)
        for step in plan.steps if dataset.reader.has_rows else ():
            if step.scope == "window":
                raise UsageError(
                    "each row of a table is an episode of one frame, so it has no neighbours. Use RLDS or LeRobot.",
                    step=step.label,
                )
        dataset.check_files()
        self._identity = SourceIdentity(dataset)
        self._flat = FlatColumns(self.episodes, self._identity, cache.folder if cache else None)
        self.cached: list[CachedPictures] = []
        self._frames = int(self.episodes.starts[-1])
        self._chosen: _Chosen | None = None

    def __len__(self) -> int:
        """The number of samples. Until `wire`, every frame counts as one."""
        return self._frames if self._chosen is None else self._chosen.count

    def close(self) -> None:
        self.episodes.close()

    def wire(self, keys: Sequence[str]) -> None:
        """Get ready to read these keys."""
        stored = {key: ByEpisode(self.episodes, field) for key, field in self._on_frames.input.items()}
        outputs, is_sample = self._outputs(stored, keys)
        needed = {each for column in outputs.values() for each in ancestry(column)}
        read = needed.union(ancestry(is_sample) if is_sample else ())
        flat = self._flat.open([c.field for c in stored.values() if c in read and _can_be_flat(c)])
        self._keys_of = {column: key for key, column in (stored | flat).items()}
        self._columns, is_sample = self._outputs(stored | flat, keys)
        self._chosen = _Chosen(is_sample, self._frames) if is_sample else None
        self.is_flat = all(key in flat for key, column in stored.items() if column in needed)
        """Nothing is decoded, so there is no gain in sharing a batch among threads."""
        if self._cache:
            self._columns = with_cached_pictures(self._columns, partial(self._cached, self._cache))
        self._read_alone = [key for key, column in self._columns.items() if _is_random_across_frames(column)]

    def _outputs(self, stored: Mapping[str, Column], keys: Sequence[str]) -> tuple[dict[str, Column], Column | None]:
        """The columns of these keys, and the one that says where samples start, if a step makes it."""
        whole = self._on_frames.run(Episode(self._on_frames.input, stored, self._frames, starts=self.episodes.starts))
        assert whole is not None
        return {key: whole.columns[key] for key in keys}, whole.columns.get(IS_SAMPLE.key)

    def _cached(self, cache: Cache, column: Column, field: Field) -> Column:
        positions = sorted({each.context.position for each in ancestry(column) if isinstance(each, Computed)})
        steps = [*self.episodes.plan.listed, *(self._listed[position] for position in positions)]
        described = [self._describe(each) for each in ancestry(column)]
        entry = self._identity.entry(cache.folder / "pictures", steps, described)
        entry = entry or cache.temporary_entry([self._name, len(self.cached)])
        entry.repeat_warnings()
        create = partial(self._identity.create, entry, f"{field.key}, {field.describe()}")
        self.cached.append(CachedPictures(column, field, self._frames, entry, create))
        return self.cached[-1]

    def _describe(self, column: Column) -> Any:
        if isinstance(column, Computed):
            return [field.to_dict() | {"key": field.key} for field in (column.op.field, *column.op.reads)]
        return self._keys_of[column]

    def one_episode(self, position: int) -> Episode | None:
        return self._on_frames.run(self.episodes[position])

    def frames_of(self, samples: Frames) -> Frames:
        return samples if self._chosen is None else self._chosen.frames_of(samples)

    def read(
        self, indices: Frames, seed: SampleSeed | None, deliver: Deliver, keys: Iterable[str] | None = None
    ) -> None:
        """Hand over the values of these frames, a few at a time, with their positions among `indices`.

        `seed` takes a sample's frame. Without it, random steps are in evaluation mode.
        """
        columns = self._columns if keys is None else {key: self._columns[key] for key in keys}
        step = max(1, _CHUNK_BYTES // max(1, sum(column.frame_bytes for column in columns.values())))
        for start in range(0, len(indices), step):
            chunk = np.arange(start, min(start + step, len(indices)))
            try:
                deliver(chunk, self._values(columns, indices[chunk], seed))
            except RefoldError as error:
                for one in () if "episode" in error.place else chunk[:, None]:  # Read apart, the faulty sample shows.
                    try:
                        deliver(one, self._values(columns, indices[one], seed))
                    except RefoldError as alone:
                        raise self._placed(alone, int(indices[one[0]])) from alone.__cause__
                raise

    def _values(self, columns: Mapping[str, Column], indices: Frames, seed: SampleSeed | None) -> dict[str, Array]:
        reading, alone = Reading(seed), self._read_alone if seed else ()
        values = {key: reading.get(column, indices) for key, column in columns.items() if key not in alone}
        if alone and seed:  # All the frames of a window get the random numbers of its sample.
            readings = [Reading(partial(_always, seed(index))) for index in indices.tolist()]
            for key in alone:
                parts = [own.get(self._columns[key], one) for own, one in zip(readings, indices[:, None], strict=True)]
                values[key] = concatenate(parts, self._on_frames.schema[key])
        return values

    def _placed(self, error: RefoldError, index: int) -> RefoldError:
        position = int(self.episodes.position_of(np.array(index)))
        start, stop = self.episodes.starts[position : position + 2].tolist()
        frame = error.place.get("frame")
        # A step counts the frames of all episodes, where a stored image knows its own number.
        if frame is None or (error.cause is None and start <= frame < stop):
            frame = (index if frame is None else frame) - start
        error.place = {**self.episodes[position].place, **error.place, "frame": frame}
        return error


class _Chosen:
    """The frames at which samples start, held as runs, so that the map is small for any number of frames."""

    def __init__(self, is_sample: Column, frames: int) -> None:
        chunks = (np.arange(start, min(start + _CHUNK_FRAMES, frames)) for start in range(0, frames, _CHUNK_FRAMES))
        flags = np.concatenate([Reading().get(is_sample, chunk) for chunk in chunks])
        starts, stops = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
        if not len(starts):
            raise UsageError("every frame lies in a pause. Loosen the limits of `skip_pauses`.")
        self._ends = np.cumsum(stops - starts)
        self._skipped_before = stops - self._ends
        self.count = int(self._ends[-1])

    def frames_of(self, samples: Frames) -> Frames:
        frames: Frames = samples + self._skipped_before[self._ends.searchsorted(samples, side="right")]
        return frames


def _needs_one_episode(step: Step) -> bool:
    return not all(isinstance(op, Compute | Move | FromColumns) for op in step.ops)


def _can_be_flat(column: ByEpisode) -> bool:
    return can_be_flat(column.field) and not column.is_random


def _is_random_across_frames(column: Column) -> bool:
    windows = (each for each in ancestry(column) if isinstance(each, OtherFrames | ByEpisode))
    return any(each.is_random for window in windows for each in ancestry(window))


def _always(numbers: tuple[int, ...], frame: int) -> tuple[int, ...]:
    return numbers
