"""Write the episodes of one task: their rows, their videos, and their lines of metadata."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames
from refold.errors import UsageError
from refold.formats.base import KeptEpisode, ParallelMap, Sink, Written
from refold.formats.lerobot import stats
from refold.formats.lerobot.arrow import plain
from refold.formats.lerobot.cameras import Camera, Piece, Reel, sample_of_copy
from refold.formats.lerobot.declare import statistics_divisor
from refold.formats.lerobot.footage import Slot
from refold.formats.lerobot.layout import TASK
from refold.formats.lerobot.table import RowWriter
from refold.formats.lerobot.versions import EpisodeLine, Version, VideoPlace
from refold.media.video.clips import Clip
from refold.media.video.column import VideoColumn
from refold.storage import Location

_PIECES_AT_ONCE = 32


class Target(NamedTuple):
    """What is the same for every task of an output."""

    folder: Location
    schema: Schema
    fps: float
    version: Version
    cameras: Mapping[str, Camera]
    pictures: Sequence[Field]
    convert: Callable[[Episode], tuple[Episode, dict[str, list[str]]]]


class Placement(NamedTuple):
    """The numbers that a task's episodes get within their split's dataset."""

    root: str
    """The dataset's folder with a slash, or nothing."""
    episodes: Sequence[KeptEpisode]
    first_episode: int
    first_index: int
    file: int
    videos: Mapping[str, Sequence[Slot]]
    """By camera, one for each episode."""
    tasks: Mapping[str, int]
    """The number of each text that they use."""
    sampled_every: int
    """Of the episodes whose video is copied along with its statistics, one in so many is decoded for quantiles."""
    sampled_frames: int
    types: Mapping[str, str]
    """Of the episode-level values that have a type of their own in the table of episodes."""


class TaskSink(Sink):
    def __init__(self, target: Target, placement: Placement, parallel_map: ParallelMap, stack: ExitStack) -> None:
        self._target, self._placement, self._parallel_map = target, placement, parallel_map
        self._seen = [KeptEpisode(*episode) for episode in placement.episodes]
        self._folder = target.folder / placement.root
        self._tasks = placement.tasks
        self._index = placement.first_index
        self._lines: list[EpisodeLine] = []
        self._rows = RowWriter(self._folder, target.schema, parallel_map, stack)
        self._reels = {key: Reel(self._folder, target.fps, stack) for key in target.cameras}
        self._tallies = {field.key: stats.PixelTally(field, statistics_divisor(field)) for field in target.pictures}

    def add(self, source: Episode) -> None:
        target, position = self._target, len(self._lines)
        episode, texts = target.convert(source)
        expected = self._seen[position]
        if len(episode) != expected.length or not all(text in self._tasks for own in texts.values() for text in own):
            raise self._changed()
        number = self._placement.first_episode + position
        episode = episode.with_columns({**episode.columns, **self._numbering(len(episode), number, texts)})
        summaries, samples = self._rows.add(episode, target.version.data_file(number, self._placement.file))
        slots = {key: Slot(*own[position]) for key, own in self._placement.videos.items()}
        places = {}
        for key, slot in slots.items():
            if slot.method != "follow":
                self._reels[key].turn_to(target.version.video_file(key, number, slot.file))
            places[key] = VideoPlace(slot.file, slot.start / target.fps, (slot.start + len(episode)) / target.fps)
        samples.update(self._add_videos(episode, slots))
        for key, tally in self._tallies.items():
            rows = tally.add_sample(samples[key], len(episode)) if key in samples else self._stats(episode, key, number)
            summaries[key] = tally.add_moments(rows, len(episode))
        values = {key: plain(episode.read_once(key)[0], f) for key, f in episode.schema.items() if f.per_episode}
        line = EpisodeLine(number, expected.facts["tasks"], len(episode), self._index, places, summaries, values)
        self._lines.append(line)
        self._index += len(episode)

    def _changed(self) -> UsageError:
        return UsageError(
            "the episodes are not what they were when they were counted. "
            "Leave the source alone during a run, and let steps of your own choose alike each time."
        )

    def _numbering(self, length: int, number: int, texts: Mapping[str, Sequence[str]]) -> dict[str, Column]:
        frames = np.arange(length)
        columns: dict[str, Array] = {
            "timestamp": (frames / self._target.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(length, number),
            "index": self._index + frames,
        }
        for key, own in texts.items():
            columns["task_index" if key == TASK else key] = np.array([self._tasks[text] for text in own], np.int64)
        return {key: ArrayColumn(values) for key, values in columns.items()}

    def _add_videos(self, episode: Episode, slots: Mapping[str, Slot]) -> dict[str, list[Array]]:
        """Returns a sample of the pixels of each camera that is encoded with loss."""
        samples: dict[str, list[Array]] = {key: [] for key, slot in slots.items() if slot.method == "encode"}
        work = [(key, part) for key, slot in slots.items() for part in self._parts(episode, key, slot)]

        def make(item: tuple[str, Clip | Frames]) -> Clip | Piece:
            key, part = item
            if isinstance(part, Clip):
                return part
            camera = self._target.cameras[key]
            return camera.encode(episode, part) if key in samples else camera.encode_losslessly(episode, part)

        for start in range(0, len(work), _PIECES_AT_ONCE):
            batch = work[start : start + _PIECES_AT_ONCE]
            is_copy = all(isinstance(part, Clip) for _, part in batch)
            results = map(make, batch) if is_copy else self._parallel_map(make, batch)
            for (key, part), made in zip(batch, results, strict=True):
                if isinstance(made, Clip):
                    self._reels[key].add_clip(made)
                    continue
                source = self._target.cameras[key].source_of(episode)
                is_spliced = key not in samples and source is not None and source.codec == "av1"
                self._reels[key].add_piece(made.data, len(part), source, is_spliced)
                samples.get(key, []).extend(made.sample)
        return samples

    def _parts(self, episode: Episode, key: str, slot: Slot) -> Sequence[Clip | Frames]:
        camera = self._target.cameras[key]
        if slot.method == "follow":
            return []
        if slot.method == "encode":
            return camera.pieces(len(episode))
        if slot.method == "lossless":
            return camera.lossless_parts(episode)
        if clip := camera.clip(episode, 0, slot.frames):
            return [clip]
        raise self._changed()

    def _stats(self, episode: Episode, key: str, number: int) -> Array:
        """Of pixels that stay as they are. Where the source states them, next to nothing is decoded."""
        column, tally = episode.columns[key], self._tallies[key]
        if not isinstance(column, VideoColumn):
            raise self._changed()
        is_whole = len(episode) == column.video.length and column.video.codes is None
        stated = stats.stated_statistics(column.video.read_stats()) if is_whole else None
        if stated is None:
            return tally.add_sample(sample_of_copy(episode, key, stats.sampled_frames(len(episode))), len(episode))
        every = self._placement.sampled_every
        is_turn = number % every == 0
        # An episode without quantiles gets those of its task's sample, so a task must have one.
        is_last_chance = len(self._lines) == len(self._seen) - 1 and tally.is_empty
        if is_turn or (is_last_chance and self._target.version.HAS_QUANTILES and self._lacks_quantiles(key, stated)):
            track, frames, _ = column.video.find()
            keys = np.flatnonzero(track.samples.is_key[track.sample_of[frames]])
            keys = keys if len(keys) else np.arange(1)
            frames = keys[stats.sampled_frames(len(keys), self._placement.sampled_frames if is_turn else 1)]
            tally.add_sample(sample_of_copy(episode, key, frames), len(episode) * (every if is_turn else 1))
        return stated

    def _lacks_quantiles(self, key: str, rows: Array) -> bool:
        return any(len(own) < len(stats.NAMES) for own in (rows, *(line.summaries[key] for line in self._lines)))

    def close(self) -> Written:
        if len(self._lines) != len(self._seen):
            raise self._changed()
        if not self._lines:
            return Written([], None)
        self._rows.turn_to(None)
        for reel in self._reels.values():
            reel.turn_to(None)
        for key, tally in self._tallies.items():
            quantiles = tally.quantiles()[:, :, None, None]
            for line in self._lines:
                if len(own := line.summaries[key]) < len(stats.NAMES):
                    line.summaries[key] = np.concatenate([own, quantiles.clip(own[0], own[1])])
        lines = self._target.version.write_lines(self._folder, self._placement.file, self._lines, self._placement.types)
        names = [*self._rows.files, *(name for reel in self._reels.values() for name in reel.files), *lines]
        facts: dict[str, Any] = {key: tally.save() for key, tally in self._tallies.items()}
        return Written([self._placement.root + name for name in names], facts)
