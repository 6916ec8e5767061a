"""Write one camera's video: the source's packets where they can be cut out, and else a fresh encoding."""

from __future__ import annotations

import io
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, Any, NamedTuple

import av
import numpy as np

from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, resolve
from refold.errors import DataError, UsageError, located
from refold.formats.lerobot import stats
from refold.formats.lerobot.columns import VideoColumn, VideoPicture
from refold.formats.lerobot.declare import video_settings
from refold.formats.lerobot.features import depth_codes, notes_of
from refold.media.video.clips import Clip, join
from refold.media.video.encoding import encode
from refold.media.video.pixels import frame_of_colours
from refold.media.video.track import read_track
from refold.storage import Location
from refold.utils.fingerprint import fingerprint

_READ_BYTES = 12 << 20
_SHORTEST_PIECE = 48
_LONGEST_PIECE = 256
_METRES = {"m": 1.0, "mm": 0.001}
_PLAIN_COLOURS = (2, 5, 6)  # Unspecified, and the two names of BT.601, which decoders then assume.
_FULL_RANGE = 2


class Piece(NamedTuple):
    """Consecutive frames, as an MP4 file of their own."""

    data: bytes
    sample: list[Array]


class Camera:
    def __init__(self, field: Field, fps: float, is_changed: bool) -> None:
        self.field = field
        self.settings = video_settings(field, fps)
        self._codes = depth_codes(notes_of(field).get("feature", {})) if self.settings.is_depth else None
        self._is_asked_anew = field.quality is not None or field.keyframe_interval is not None
        if self._codes and field.unit not in _METRES:
            raise UsageError(f"depth video takes mm or m, but {field.key!r} is in {field.unit}. Leave it as images.")
        if is_changed or self._is_asked_anew:
            self.check_size()

    def check_size(self) -> None:
        if objection := self.settings.objection():
            height, width = self.settings.size
            raise UsageError(
                f"{self.settings.codec} cannot take {self.field.key!r} at {height}x{width}: {objection}. "
                "Resize, crop or pad it, or pass --images."
            )

    def clip(self, episode: Episode) -> Clip | str | None:
        """The packets to copy. Else why untouched video must be encoded again, or None if the user asked for it."""
        column = episode.columns[self.field.key]
        if not isinstance(column, VideoColumn) or self._is_asked_anew:
            return None
        codec = column.video.find()[0].codec
        if codec != self.field.encoding:
            return None if self.field.encoding_chosen else f"it is {codec} where the first is {self.field.encoding}"
        if column.video.codes != self._codes:
            return "its depth codes differ from the first's"
        return column.clip() or "its cut does not fall on key frames"

    def signature(self, clip: Clip) -> str:
        return fingerprint(clip.track.description.hex())

    def pieces(self, length: int) -> list[Frames]:
        """Runs to encode apart, so that workers can share an episode. Each starts where a key frame is due."""
        count = 2 * math.ceil(length / (2 * _LONGEST_PIECE)) if length >= 2 * _SHORTEST_PIECE else 1
        interval = self.settings.keyframe_interval
        cuts = {min(length, round(length * part / count / interval) * interval) for part in range(count)}
        return [np.arange(start, stop) for start, stop in pairwise(sorted({*cuts, length}))]

    def pictures(self, episode: Episode, frames: Frames) -> Iterator[tuple[int, Any]]:
        key, step = self.field.key, max(1, _READ_BYTES // max(1, episode.columns[self.field.key].frame_bytes))
        for start in range(0, len(frames), step):
            run = frames[start : start + step]
            for frame, picture in zip(run.tolist(), episode.read([key], run)[key], strict=True):
                if picture is None:
                    message = "there is no picture, and video has no gaps. Pass --images, or drop the field."
                    raise DataError(message, field=key, frame=frame)
                yield frame, picture

    def encode(self, episode: Episode, frames: Frames) -> Piece:
        sampled, sample = set(stats.sampled_frames(len(episode)).tolist()), []

        def converted() -> Iterator[av.VideoFrame]:
            for frame, picture in self.pictures(episode, frames):
                if frame in sampled:
                    sample.append(stats.sampled_pixels(resolve(picture)))
                yield self._frame(picture)

        with located(field=self.field.key):
            return Piece(encode(converted(), self.settings), sample)

    def _frame(self, picture: Any) -> av.VideoFrame:
        if self._codes:
            return self._codes.frame_of(resolve(picture).astype(np.float64) * _METRES[str(self.field.unit)])
        if isinstance(picture, VideoPicture):
            # Going through RGB would round the pixels twice more.
            frame = picture.frame()
            if (
                frame.format.name == "yuv420p"
                and frame.colorspace in _PLAIN_COLOURS
                and frame.color_range != _FULL_RANGE
            ):
                return frame
        return frame_of_colours(resolve(picture))


class Reel:
    """One camera's video file in the making. The index comes first in it, so it is written once all clips are known."""

    def __init__(self, folder: Location, fps: float, stack: ExitStack) -> None:
        self._folder, self._fps, self._stack = folder, fps, stack
        self._name: str | None = None
        self._clips: list[Clip] = []
        self._spool: IO[bytes] | None = None
        self.length = 0
        self.files: list[str] = []

    def turn_to(self, name: str | None) -> None:
        """Finish the file, unless it is this one."""
        if name == self._name:
            return
        if self._name:
            with (self._folder / self._name).create() as file:
                join(self._clips, self._fps, file)
            self.files.append(self._name)
        if self._spool:
            self._spool.truncate(0)
        self._name, self._clips, self.length = name, [], 0

    def add_clip(self, clip: Clip) -> None:
        self._clips.append(clip)
        self.length += clip.length

    def add_piece(self, data: bytes, length: int) -> None:
        spool = self._spool = self._spool or self._stack.enter_context(tempfile.TemporaryFile(prefix="refold-"))  # noqa: SIM115
        start = spool.seek(0, io.SEEK_END)
        spool.write(data)

        def read(offset: int, size: int) -> bytes:
            spool.seek(start + offset)
            return spool.read(size)

        track = read_track(io.BytesIO(data), read)
        assert len(track) == length, f"the encoder made {len(track)} frames of {length}"
        self.add_clip(Clip(track, slice(0, length), {}))


def sample_of_copy(episode: Episode, key: str, frames: Sequence[int] | Frames) -> list[Array]:
    runs = np.array_split(np.asarray(frames, np.int64), max(1, len(frames) // 4))
    return [stats.sampled_pixels(resolve(picture)) for run in runs for picture in episode.read([key], run)[key]]
