"""A camera's video as a lazy column, whose packets a writer can copy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import av
import numpy as np

from refold.data.column import Reading, StoredColumn
from refold.data.field import Field
from refold.data.values import Array, Frames, Lazy, box
from refold.errors import DataError, located
from refold.media.video.clips import Clip, cut
from refold.media.video.decoding import Decoders
from refold.media.video.pixels import DepthCodes, colours_of
from refold.media.video.track import RESTORE, Track


class Video(Protocol):
    """One camera of one episode."""

    field: Field
    length: int
    place: Mapping[str, Any]
    decoders: Decoders
    codes: DepthCodes | None

    @property
    def read_stats(self) -> Callable[[], Any]:
        """What the dataset says of these pixels, if anything."""

    def find(self) -> tuple[Track, Frames, int]:
        """The track, its frame for each row, and the last sample that those need."""


class VideoColumn(StoredColumn):
    def __init__(self, video: Video) -> None:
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

    def __init__(self, video: Video, number: int, decode: Callable[[], dict[int, av.VideoFrame]]) -> None:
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
