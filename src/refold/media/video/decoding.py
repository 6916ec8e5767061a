"""Decode chosen frames of tracks, from any number of threads."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import av

from refold.media.video.track import Track, bad_video

_READ_BYTES = 4 << 20
_DECODERS_PER_THREAD = 6
# MP4's and QuickTime's: primaries, transfer and colour space in two bytes each, and in MP4's a bit for the full range.
_COLOUR_BOX = re.compile(rb"colrncl(?:(x)|c).{4}\0(?P<space>[\1\2\4-\7\x09])(?P<range>(?(1).))", re.DOTALL)


class Decoders:
    """Open decoders that remember where they stopped, a few for each thread that reads. They hold no file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Decoder] = []
        """The longest unused first."""
        self._busy = self._most_busy = 0
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, ()

    def decode(self, track: Track, frames: Sequence[int], last_sample: int) -> list[av.VideoFrame]:
        """`frames` ascend. No sample after `last_sample` is read, so damage there is another episode's."""
        if self._process != os.getpid():  # After a fork, the lock may be held by a thread that is gone.
            vars(self).update(vars(Decoders()))
        decoder = self._take(track, frames[0])
        try:
            decoded = decoder.decode(track, frames, last_sample)
        except av.FFmpegError as error:
            raise bad_video(f"corrupt ({error.strerror})") from None
        finally:
            with self._lock:
                self._busy -= 1
        with self._lock:
            self._idle.append(decoder)
            del self._idle[: -_DECODERS_PER_THREAD * self._most_busy]
        return decoded

    def close(self) -> None:
        with self._lock:
            self._idle.clear()

    def _take(self, track: Track, frame: int) -> _Decoder:
        with self._lock:
            self._busy += 1
            self._most_busy = max(self._most_busy, self._busy)
            fitting = [decoder for decoder in self._idle if decoder.description == track.description]
            near = [decoder for decoder in fitting if decoder.is_near(track, frame)]
            is_full = len(self._idle) + self._busy > _DECODERS_PER_THREAD * self._most_busy
            chosen = (
                max(near, key=lambda decoder: decoder.shown) if near else fitting[0] if fitting and is_full else None
            )
            if chosen:
                self._idle.remove(chosen)
        return chosen or _Decoder(track)


class _Decoder:
    def __init__(self, track: Track) -> None:
        self.description = track.description
        self.shown = -1
        """The last frame that was asked for."""
        self._context: Any = None
        self._track: Track | None = None
        self._next_sample = 0
        self._is_drained = False
        self._ready: dict[int, av.VideoFrame] = {}
        self._buffer, self._buffer_start = memoryview(b""), 0

    def is_near(self, track: Track, frame: int) -> bool:
        """Whether going on is no more work than starting again at the frame's key frame."""
        if track is not self._track:
            return False
        can_go_on = frame > self.shown and not self._is_drained and track.start_of[frame] <= self._next_sample
        return frame in self._ready or bool(can_go_on)

    def decode(self, track: Track, frames: Sequence[int], last_sample: int) -> list[av.VideoFrame]:
        decoded = []
        read_until = int(track.sample_of[frames[-1]])
        for position, frame in enumerate(frames):
            if not self.is_near(track, frame):
                self._restart(track, int(track.start_of[frame]))
            self.shown = frame
            self._ready = {number: ready for number, ready in self._ready.items() if number >= frame}
            is_run = frames[-1] - frame < 4 * (len(frames) - position)
            while frame not in self._ready:
                if self._is_drained or self._ready:
                    raise bad_video(f"corrupt: its frame {frame} cannot be decoded")
                self._step(track, last_sample, read_until if is_run else int(track.sample_of[frame]))
            decoded.append(self._ready[frame])
        self._buffer = memoryview(b"")
        return decoded

    def _restart(self, track: Track, sample: int) -> None:
        if self._context is None:
            # FFmpeg's own AV1 decoder needs hardware.
            self._context = av.CodecContext.create("libdav1d" if track.codec == "av1" else track.codec, "r")
            self._context.extradata = track.extradata or None
            self._context.thread_count = 1
            if tags := _COLOUR_BOX.search(track.description):  # The stream's own tags, if it has any, come first.
                self._context.colorspace = tags["space"][0]
                self._context.color_range = 2 if tags["range"] >= b"\x80" else 1
            # Otherwise the decoder would paint over damage. That of H.264 flags such frames, and told to be
            # strict, it would refuse to start at the key frame of an open group.
            self._context.options = {} if track.codec == "h264" else {"err_detect": "explode"}
        else:
            self._context.flush_buffers()
        self._track, self._next_sample, self._is_drained = track, sample, False
        self._ready, self._buffer = {}, memoryview(b"")

    def _step(self, track: Track, last_sample: int, read_until: int) -> None:
        packet = None
        if self._next_sample <= last_sample:
            data = self._bytes_of(track, self._next_sample, read_until)
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts = self._next_sample
            self._next_sample += 1
        self._is_drained = packet is None
        for frame in self._context.decode(packet):
            number = -1 if frame.pts is None else int(track.frame_of[frame.pts])
            if frame.is_corrupt:  # Even one that was not asked for, since later frames are built on it.
                raise bad_video(f"corrupt: its frame {number} is damaged")
            if number >= self.shown:
                self._ready[number] = frame

    def _bytes_of(self, track: Track, sample: int, read_until: int) -> Any:
        offsets, sizes = track.samples.offsets, track.samples.sizes
        offset, size = int(offsets[sample]), int(sizes[sample])
        if not self._buffer_start <= offset <= self._buffer_start + len(self._buffer) - size:
            wanted = int(offsets[read_until] + sizes[read_until]) - offset
            self._buffer = memoryview(track.read(offset, max(size, min(wanted, _READ_BYTES))))
            self._buffer_start = offset
            if len(self._buffer) < size:
                raise bad_video("cut short")
        return self._buffer[offset - self._buffer_start :][:size]
