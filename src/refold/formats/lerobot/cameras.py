"""Write one camera's video: the source's packets where they can be cut out, and else a fresh encoding."""

from __future__ import annotations

import dataclasses
import io
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, Any, NamedTuple

import av
import numpy as np

from refold.data.column import Reading, as_slice
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, resolve
from refold.errors import DataError, UsageError, located
from refold.formats.lerobot import stats
from refold.formats.lerobot.declare import video_settings
from refold.formats.lerobot.features import depth_codes, notes_of
from refold.formats.lerobot.footage import Footage, Stretch
from refold.media.video.clips import Clip, cut, join, sample_at_cut
from refold.media.video.column import VideoColumn, VideoPicture
from refold.media.video.encoding import Settings, encode, exact_settings
from refold.media.video.pixels import frame_of_colours
from refold.media.video.track import Track, read_track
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
        self._exact: dict[bytes, Settings | None] = {}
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

    def survey(self, episode: Episode) -> tuple[Footage, str | None]:
        """How the episode's video can be made, and why, if untouched video must be encoded again with loss."""
        column = episode.columns[self.field.key]
        if not isinstance(column, VideoColumn):
            return Footage("encode", ""), None
        track, frames, _ = column.video.find()
        anew = Footage("encode", track.matrix.hex() if track.is_rotated else "")
        if self._is_asked_anew or (track.codec != self.field.encoding and self.field.encoding_chosen):
            return anew, None
        if track.codec != self.field.encoding:
            return anew, f"it is {track.codec} where the first is {self.field.encoding}"
        if column.video.codes != self._codes:
            return anew, "its depth codes differ from the first's"
        signature = fingerprint((track.description + track.matrix).hex())
        frames, file = frames[column.rows], str(column.video.place["file"])
        if clip := column.clip():
            is_last = clip.samples.stop == len(track.samples.sizes)
            stretch = Stretch(file, signature, int(frames[0]), clip.samples.start, clip.samples.stop)
            return Footage("copy", signature, None if is_last else stretch), None
        if len(episode) < column.video.length or as_slice(frames) is None:
            return anew, "its cut does not fall on key frames"
        first, stop = int(frames[0]), int(frames[-1]) + 1
        ends = sample_at_cut(track, first, is_start=True), sample_at_cut(track, stop, is_start=False)
        stretch = Stretch(file, signature, first, *ends)
        if not self._exact_settings(column):
            return anew._replace(stretch=stretch), None
        return Footage("lossless", signature if track.codec == "av1" else f"lossless {signature}", stretch), None

    def _exact_settings(self, column: VideoColumn) -> Settings | None:
        track = column.video.find()[0]
        if track.description not in self._exact:
            can_encode = track.codec == self.settings.codec
            frame = column.read(np.arange(1), Reading())[0].frame() if can_encode else None
            self._exact[track.description] = exact_settings(frame, self.settings) if frame else None
        return self._exact[track.description]

    def source_of(self, episode: Episode) -> Track | None:
        column = episode.columns[self.field.key]
        return column.video.find()[0] if isinstance(column, VideoColumn) else None

    def clip(self, episode: Episode, start: int, length: int) -> Clip | None:
        """The packets of so many frames from this one on. They may reach into the episodes that follow."""
        column = episode.columns[self.field.key]
        if not isinstance(column, VideoColumn):
            return None
        track, frames, _ = column.video.find()
        return cut(track, frames[column.rows[start]] + np.arange(length), column.video.place)

    def lossless_parts(self, episode: Episode) -> list[Clip | Frames]:
        """The runs of frames to encode, and any packets between them that can still be copied.

        Only AV1 can mix the two in a file, since each of its key frames states the encoder's settings.
        """
        column = episode.columns[self.field.key]
        assert isinstance(column, VideoColumn)
        track, frames, _ = column.video.find()
        cuts = np.flatnonzero(track.cuts[frames[0] : frames[-1] + 2]).tolist() if track.codec == "av1" else []
        clip = self.clip(episode, cuts[0], cuts[-1] - cuts[0]) if len(cuts) > 1 else None
        if not clip:
            return [*self.pieces(len(episode))]
        head, tail = self.pieces(cuts[0]), self.pieces(len(episode) - cuts[-1])
        return [*head, clip, *(cuts[-1] + piece for piece in tail)]

    def encode_losslessly(self, episode: Episode, frames: Frames) -> Piece:
        column = episode.columns[self.field.key]
        assert isinstance(column, VideoColumn)
        settings = self._exact_settings(column)
        assert settings
        with located(field=self.field.key):
            return Piece(encode((picture.frame() for _, picture in self.pictures(episode, frames)), settings), [])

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
                    message = (
                        "there is no picture, and video has no gaps. Pass --images for a black one, or drop the field."
                    )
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
        self._name, self._clips = name, []

    def add_clip(self, clip: Clip) -> None:
        self._clips.append(clip)

    def add_piece(self, data: bytes, length: int, source: Track | None, is_spliced: bool) -> None:
        """`source` is the video that its frames come from. A spliced piece shares the file with packets of that."""
        spool = self._spool = self._spool or self._stack.enter_context(tempfile.TemporaryFile(prefix="refold-"))  # noqa: SIM115
        start = spool.seek(0, io.SEEK_END)
        spool.write(data)

        def read(offset: int, size: int) -> bytes:
            spool.seek(start + offset)
            return spool.read(size)

        track = read_track(io.BytesIO(data), read)
        assert len(track) == length, f"the encoder made {len(track)} frames of {length}"
        if source:
            description = source.description if is_spliced else track.description
            delay = source.delay if source.codec == track.codec else track.delay
            track = dataclasses.replace(track, description=description, matrix=source.matrix, delay=delay)
        self.add_clip(Clip(track, slice(0, length), {}))


def sample_of_copy(episode: Episode, key: str, frames: Sequence[int] | Frames) -> list[Array]:
    runs = np.array_split(np.asarray(frames, np.int64), max(1, len(frames) // 4))
    return [stats.sampled_pixels(resolve(picture)) for run in runs for picture in episode.read([key], run)[key]]
