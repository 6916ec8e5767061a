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
from refold.data.values import Array
from refold.errors import UsageError
from refold.formats.base import KeptEpisode, ParallelMap, Sink, Written
from refold.formats.lerobot import stats
from refold.formats.lerobot.arrow import plain
from refold.formats.lerobot.cameras import Camera, Reel, sample_of_copy
from refold.formats.lerobot.columns import VideoColumn
from refold.formats.lerobot.layout import TASK
from refold.formats.lerobot.table import RowWriter
from refold.formats.lerobot.versions import EpisodeLine, Version, VideoPlace
from refold.media.video.clips import Clip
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
    videos: Mapping[str, Sequence[int]]
    """By camera, each episode's file."""
    tasks: Mapping[str, int]
    """The number of each text that they use."""
    sampled_every: int
    """Of the episodes whose video is copied along with its statistics, one in so many is decoded for quantiles."""
    sampled_frames: int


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
        self._tallies = {field.key: stats.PixelTally(field) for field in target.pictures}

    def add(self, source: Episode) -> None:
        target, position = self._target, len(self._lines)
        episode, texts = target.convert(source)
        expected = self._seen[position]
        if len(episode) != expected.length or not all(text in self._tasks for own in texts.values() for text in own):
            raise self._changed()
        number = self._placement.first_episode + position
        episode = episode.with_columns({**episode.columns, **self._numbering(len(episode), number, texts)})
        summaries, samples = self._rows.add(episode, target.version.data_file(number, self._placement.file))
        places = {}
        for key, reel in self._reels.items():
            file = self._placement.videos[key][position]
            reel.turn_to(target.version.video_file(key, number, file))
            places[key] = VideoPlace(file, reel.length / target.fps, (reel.length + len(episode)) / target.fps)
        encoded = [camera for key, camera in target.cameras.items() if not expected.facts["videos"][key]]
        samples.update(self._encode(episode, encoded))
        for key, tally in self._tallies.items():
            moments = (
                tally.add_sample(samples[key], len(episode)) if key in samples else self._copy(episode, key, number)
            )
            summaries[key] = tally.add_moments(moments, len(episode))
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

    def _encode(self, episode: Episode, cameras: Sequence[Camera]) -> dict[str, list[Array]]:
        samples: dict[str, list[Array]] = {camera.field.key: [] for camera in cameras}
        work = [(camera, frames) for camera in cameras for frames in camera.pieces(len(episode))]
        for start in range(0, len(work), _PIECES_AT_ONCE):
            batch = work[start : start + _PIECES_AT_ONCE]
            pieces = self._parallel_map(lambda item: item[0].encode(episode, item[1]), batch)
            for (camera, frames), piece in zip(batch, pieces, strict=True):
                self._reels[camera.field.key].add_piece(piece.data, len(frames))
                samples[camera.field.key] += piece.sample
        return samples

    def _copy(self, episode: Episode, key: str, number: int) -> Array:
        """Returns the moments of the pixels. Where the source states them, next to nothing is decoded."""
        clip, column, tally = self._target.cameras[key].clip(episode), episode.columns[key], self._tallies[key]
        if not isinstance(clip, Clip) or not isinstance(column, VideoColumn):
            raise self._changed()
        self._reels[key].add_clip(clip)
        is_whole = len(episode) == column.video.length and column.video.codes is None
        stated = stats.stated_moments(column.video.read_stats()) if is_whole else None
        if stated is None:
            return tally.add_sample(sample_of_copy(episode, key, stats.sampled_frames(len(episode))), len(episode))
        every = self._placement.sampled_every
        if number % every == 0:
            keys = np.flatnonzero(clip.track.samples.is_key[clip.samples])
            frames = keys[stats.sampled_frames(len(keys), self._placement.sampled_frames)]
            tally.add_sample(sample_of_copy(episode, key, frames), len(episode) * every)
        return stated

    def close(self) -> Written:
        if len(self._lines) != len(self._seen):
            raise self._changed()
        if not self._lines:
            return Written([], None)
        self._rows.turn_to(None)
        for reel in self._reels.values():
            reel.turn_to(None)
        lines = self._target.version.write_lines(self._folder, self._placement.file, self._lines)
        names = [*self._rows.files, *(name for reel in self._reels.values() for name in reel.files), *lines]
        facts: dict[str, Any] = {key: tally.save() for key, tally in self._tallies.items()}
        return Written([self._placement.root + name for name in names], facts)
