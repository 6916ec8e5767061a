"""Cut runs of packets out of tracks and join them into a new file, without decoding."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from refold.clock import as_fraction
from refold.data.column import as_slice
from refold.data.values import Array, Frames
from refold.errors import located
from refold.media.video.packets import is_well_formed, starts_afresh
from refold.media.video.track import UPRIGHT, Track, bad_video, box

_READ_BYTES = 4 << 20
_PLAIN, _WIDE = b"\0\0\0\0", b"\1\0\0\0"  # Version 0 of a box, and version 1 with its 64-bit times.


class Clip(NamedTuple):
    """Consecutive samples that decode on their own."""

    track: Track
    samples: slice
    place: Mapping[str, Any]
    """For errors."""

    @property
    def length(self) -> int:
        return int(self.samples.stop - self.samples.start)

    def blocks(self) -> Iterator[bytes]:
        """The packets' bytes. Their framing is checked, which finds most damage at no cost in decoding."""
        offsets, sizes = self.track.samples.offsets[self.samples], self.track.samples.sizes[self.samples]
        apart = (offsets[1:] != (offsets + sizes)[:-1]) | (np.diff(np.cumsum(sizes) // _READ_BYTES) > 0)
        for start, stop in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(sizes)]):
            length = int(sizes[start:stop].sum())
            data = self.track.read(int(offsets[start]), length)
            with located(**self.place):
                if len(data) < length:
                    raise bad_video("cut short")
                if not is_well_formed(self.track, data, sizes[start:stop]):
                    raise bad_video(f"corrupt: some of its packets are not {self.track.codec}")
            yield data


def cut(track: Track, frames: Frames, place: Mapping[str, Any]) -> Clip | None:
    """The clip of exactly these frames, if there is one.

    It must end at a key frame too: a packet before that may carry a later frame, hidden, for others to refer to.
    """
    if not len(frames) or as_slice(frames) is None:
        return None
    samples = track.sample_of[frames]
    start, stop = int(samples[0]), int(samples[0]) + len(samples)
    is_key = track.samples.is_key
    whole = samples.min() == start and samples.max() == stop - 1
    if not (whole and is_key[start] and (stop == len(is_key) or is_key[stop]) and starts_afresh(track, start)):
        return None
    return Clip(track, slice(start, stop), place)


def sample_at_cut(track: Track, frame: int, is_start: bool) -> int | None:
    """The sample with which a clip can start, or before which one can stop, at this frame."""
    if not track.cuts[frame]:
        return None
    sample = int(track.sample_of[frame]) if frame < len(track) else len(track.samples.sizes)
    return sample if not is_start or starts_afresh(track, sample) else None


def join(clips: Sequence[Clip], fps: float, file: BinaryIO) -> None:
    """Write one MP4 file, front to back: the index, then the frames at a constant rate from time 0."""
    track = clips[0].track
    assert all(clip.track.description == track.description for clip in clips), "these packets cannot share a file"
    sizes = np.concatenate([clip.track.samples.sizes[clip.samples] for clip in clips])
    is_key = np.concatenate([clip.track.samples.is_key[clip.samples] for clip in clips])
    frames = [clip.track.frame_of[clip.samples] for clip in clips]
    lateness = np.concatenate([own - own[0] - np.arange(len(own)) for own in frames])
    # Even a delay that these frames do not need is kept, or joining this file to its siblings would turn time back.
    delay = max(-int(lateness.min()), *(clip.track.delay for clip in clips))
    head = box(b"ftyp", b"isom", struct.pack(">I", 512), b"isomiso2mp41")
    data_head = struct.pack(">I4sQ", 1, b"mdat", 16 + int(sizes.sum()))
    movie = _movie(track, fps, sizes, is_key, lateness, delay)
    offsets = (len(head) + len(movie) + len(data_head) + np.cumsum(sizes) - sizes).astype(">u8").tobytes()
    file.write(head + movie[: -len(offsets)] + offsets + data_head)
    for clip in clips:
        for block in clip.blocks():
            file.write(block)


def _table(name: bytes, *columns: Any) -> bytes:
    rows = np.column_stack(columns).astype(">u4")
    return box(name, _PLAIN, struct.pack(">I", len(rows)), rows.tobytes())


def _movie(track: Track, fps: float, sizes: Array, is_key: Array, lateness: Array, delay: int) -> bytes:
    """The `moov` box. It ends in room for the samples' offsets, which depend on its size.

    `lateness` is how many frames after its turn in decoding each sample is shown.
    """
    rate, count = as_fraction(fps), len(sizes)
    # As FFmpeg chooses it. lerobot joins files without converting their times, so ours must count as its own do.
    finer = 1 << (9_999 // rate.numerator).bit_length()
    timescale, tick = rate.numerator * finer, rate.denominator * finer
    duration = count * tick
    tables = [
        box(b"stsd", _PLAIN, struct.pack(">I", 1), track.description),
        box(b"stts", _PLAIN, struct.pack(">3I", 1, count, tick)),
        _table(b"stss", np.flatnonzero(is_key) + 1),
        *([_table(b"ctts", np.ones(count), (lateness + delay) * tick)] if delay else []),
        box(b"stsc", _PLAIN, struct.pack(">4I", 1, 1, 1, 1)),
        box(b"stsz", _PLAIN, struct.pack(">II", 0, count), sizes.astype(">u4").tobytes()),
        box(b"co64", _PLAIN, struct.pack(">I", count), bytes(8 * count)),
    ]
    information = [
        box(b"vmhd", struct.pack(">I8x", 1)),
        box(b"dinf", box(b"dref", _PLAIN, struct.pack(">I", 1), box(b"url ", struct.pack(">I", 1)))),
        box(b"stbl", *tables),
    ]
    media = [
        box(b"mdhd", _WIDE, struct.pack(">16xIQH2x", timescale, duration, 0x55C4)),  # No language.
        box(b"hdlr", _PLAIN, struct.pack(">4x4s12x", b"vide"), b"VideoHandler\0"),
        box(b"minf", *information),
    ]
    height, width = track.size
    header = struct.pack(">I16xI4xQ16x36sII", 0x01000003, 1, duration, track.matrix, width << 16, height << 16)
    edits = box(b"edts", box(b"elst", _WIDE, struct.pack(">IQqI", 1, duration, delay * tick, 1 << 16)))
    return box(
        b"moov",
        box(b"mvhd", _WIDE, struct.pack(">16xIQIH10x36s24xI", timescale, duration, 1 << 16, 1 << 8, UPRIGHT, 2)),
        box(b"trak", box(b"tkhd", header), edits, box(b"mdia", *media)),
    )
