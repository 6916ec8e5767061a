"""An episode's rows and videos as lazy columns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import av
import numpy as np

from refold.data.column import Column, Reading, as_slice
from refold.data.field import Field
from refold.data.values import Array, Frames, Lazy, box
from refold.errors import DataError, located, warn
from refold.formats.lerobot.metadata import VideoSpan
from refold.formats.lerobot.rows import RowFile, Rows
from refold.media.codecs import EncodedImage
from refold.media.video.clips import Clip, cut
from refold.media.video.decoding import Decoders
from refold.media.video.pixels import DepthCodes, colours_of
from refold.media.video.track import RESTORE, Track
from refold.storage import Location

Stored = TypeVar("Stored", bound="StoredColumn")


class StoredColumn(Column):
    """It stays itself when frames are left out, so that a writer can still copy it."""

    def __init__(self, field: Field, rows: Frames) -> None:
        self.field = field
        self.rows = rows
        self.frame_bytes = field.nominal_bytes

    def take(self: Stored, frames: Frames) -> Stored:
        taken = copy.copy(self)
        taken.rows = self.rows[frames]
        return taken


class RowColumn(StoredColumn):
    def __init__(self, field: Field, rows: Frames, source: Rows, file: RowFile) -> None:
        super().__init__(field, rows)
        self._source = source
        self._file = file

    def read(self, frames: Frames, reading: Reading) -> Array:
        parts = []
        with located(file=self._file.location, field=self.field.key):
            for number, rows in self._file.parts(self.rows[frames]):
                values = self._source.block(self._file, number, self.field.key).values(self.field)
                parts.append(values[as_slice(rows) or rows])
        if len({part.dtype for part in parts}) > 1:
            return box(element for part in parts for element in part)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def arrow(self, frames: Frames) -> list[Any]:
        """The frames as they are stored, in chunks."""
        chunks = []
        with located(file=self._file.location, field=self.field.key):
            for number, rows in self._file.parts(self.rows[frames]):
                column = self._source.block(self._file, number, self.field.key).arrow(self.field.key)
                chunks += (column[run] if (run := as_slice(rows)) else column.take(rows)).chunks
        return chunks


class ImageColumn(Column):
    """Pictures that are embedded in the rows, or that the rows name."""

    def __init__(self, stored: RowColumn, folder: Location) -> None:
        self._stored = stored
        self._folder = folder
        self.frame_bytes = stored.frame_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        cells = (cell for chunk in self._stored.arrow(frames) for cell in chunk.to_pylist())
        return box(self._image(cell, frame) for cell, frame in zip(cells, frames.tolist(), strict=True))

    def _image(self, cell: Any, frame: int) -> EncodedImage | None:
        data = image_bytes(cell, self._folder)
        return EncodedImage(data, self._stored.field, frame) if data else None


def image_bytes(cell: Any, folder: Location) -> bytes | None:
    if not isinstance(cell, dict):
        return cell if isinstance(cell, bytes) else None
    if cell.get("bytes") is None and cell.get("path"):
        if (folder / cell["path"]).info() is None:
            raise DataError(f"its image {cell['path']!r} is missing. {RESTORE}")
        return bytes((folder / cell["path"]).read())
    data: bytes | None = cell.get("bytes")
    return data


class TaskColumn(Column):
    def __init__(self, numbers: Column, tasks: Mapping[int, str]) -> None:
        self._numbers = numbers
        self._tasks = tasks

    def read(self, frames: Frames, reading: Reading) -> Array:
        distinct, positions = np.unique(reading.get(self._numbers, frames).astype(float), return_inverse=True)
        if unknown := [number for number in distinct.tolist() if number not in self._tasks]:
            raise DataError(f"its task_index {unknown[0]:.0f} is not among the dataset's tasks. Fix the metadata.")
        return box(self._tasks[number] for number in distinct.tolist())[positions]


@dataclass(eq=False)
class EpisodeVideo:
    """One camera of one episode. Nothing is read until `track` or `frames` is asked for."""

    field: Field
    span: VideoSpan
    length: int
    place: Mapping[str, Any]
    open_track: Callable[[str], Track]
    read_timestamps: Callable[[], Array]
    read_stats: Callable[[], Any]
    """What the dataset says of these pixels, if anything."""
    decoders: Decoders
    codes: DepthCodes | None

    # Not `cached_property`, which up to Python 3.11 holds one lock for all instances.
    _found: tuple[Track, Frames, int] | None = None

    def find(self) -> tuple[Track, Frames, int]:
        """The track, its frame for each row, and the last sample that those need."""
        if self._found is None:
            with located(**self.place):
                track = self.open_track(self.span.file)
                if track.size != self.field.size:
                    sizes = ("x".join(map(str, size or ())) for size in (track.size, self.field.size))
                    message = "the video is {}, and the camera's first is {}. Replace it.".format(*sizes)
                    raise DataError(message, cause="mismatch")
                frames = self._match(track)
            self._found = track, frames, int(track.sample_of[frames].max(initial=0))
        return self._found

    def _match(self, track: Track) -> Frames:
        span, times, rate = self.span, track.times, track.ticks_per_second
        is_full = len(track) == span.rows_in_file
        if (is_full and len(track) == self.length) or not self.length:
            return np.arange(self.length)
        if is_full and span.overlaps:
            raise DataError(
                "its time in the video overlaps another episode's, so one of them would get the wrong frames. "
                "Fix `from_timestamp` and `to_timestamp` in the table of episodes."
            )
        # A file with a frame for each of its rows starts with the first of them, whatever its clock says.
        origin = int(times[0]) - round(span.file_start * rate) if is_full and len(times) else 0
        reach = max(0, (int(times[-1] - times[0]) // (len(times) - 1) - 1) // 2) if len(times) > 1 else 0
        start = origin + round(span.start * rate)
        stop = np.inf if span.stop is None else origin + round(span.stop * rate)
        first, end = np.searchsorted(times, [start - reach, stop - reach]).tolist()
        if end - first == self.length:
            return np.arange(first, end)
        wanted = start + np.rint(self.read_timestamps() * rate).astype(np.int64)
        frames: Frames = np.searchsorted(times, wanted - reach)
        found = (frames >= first) & (frames < end)
        found[found] = times[frames[found]] <= wanted[found] + reach
        found[1:] &= frames[1:] != frames[:-1]
        if not found.all():
            raise DataError(
                f"the video has {end - first} frames for the episode's {self.length} rows, "
                f"and none for row {np.argmin(found)}. {RESTORE}",
                cause="out of step",
            )
        warn(
            f"{self.place['file']} has more frames than rows: {end - first} for the {self.length} of episode "
            f"{self.place['episode']}. They are matched by their time stamps, and the others are left out.",
            cause="out of step",
        )
        return frames


class VideoColumn(StoredColumn):
    def __init__(self, video: EpisodeVideo) -> None:
        super().__init__(video.field, np.arange(video.length))
        self.video = video
        self.frame_bytes *= 3  # Each open decoder keeps room for as many frames as it was ever asked for at once.

    def read(self, frames: Frames, reading: Reading) -> Array:
        numbers = self.video.find()[1][self.rows[frames]].tolist()
        decode = functools.cache(functools.partial(self._decode, sorted(set(numbers))))
        pictures = {number: VideoPicture(self.video, number, decode) for number in numbers}
        return box(pictures[number] for number in numbers)

    def _decode(self, numbers: list[int]) -> dict[int, av.VideoFrame]:
        track, _, last_sample = self.video.find()
        with located(**self.video.place):
            return dict(zip(numbers, self.video.decoders.decode(track, numbers, last_sample), strict=True))

    def clip(self) -> Clip | None:
        """The packets of exactly these frames, if they can be cut out."""
        track, frames, _ = self.video.find()
        return cut(track, frames[self.rows], self.video.place)


class VideoPicture(Lazy):
    """The frames of one request are decoded together, in order, once the pixels of any are needed."""

    def __init__(self, video: EpisodeVideo, number: int, decode: Callable[[], dict[int, av.VideoFrame]]) -> None:
        self.video = video
        self._number = number
        self._decode = decode

    @property
    def shape(self) -> tuple[int, ...]:
        return self.video.field.fixed_shape

    def frame(self) -> av.VideoFrame:
        frame = self._decode()[self._number]
        if (frame.height, frame.width) != self.video.field.size:
            message = f"the video's frame {self._number} has another size. {RESTORE}"
            raise DataError(message, cause="mismatch", **self.video.place)
        return frame

    def compute(self) -> Array:
        return self.video.codes.depth_of(self.frame()) if self.video.codes else colours_of(self.frame())
