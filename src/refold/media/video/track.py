"""Where the frames of an MP4 file lie.

Its tables say so without a pass over the packets. With them a frame costs one ranged read, and an episode
is copied as a range of bytes.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from refold.data.field import Size
from refold.data.values import Array
from refold.errors import DataError
from refold.media.codecs import check_pixel_limit
from refold.utils import limits

RESTORE = "Restore it if you have a sound copy. Otherwise `refold run --skip-bad` keeps the episodes that are whole."
_CODECS = {b"avcC": "h264", b"hvcC": "hevc", b"av1C": "av1"}
_ENTRY_HEADER = 86
_MOST_DELAY = 16
UPRIGHT = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)


def bad_video(state: str) -> DataError:
    return DataError(f"the video is {state}. {RESTORE}", cause="undecodable")


class Samples(NamedTuple):
    """The packets of a track, in the order in which they are decoded."""

    offsets: Array
    sizes: Array
    times: Array
    """When each is shown, in ticks."""
    is_key: Array
    is_shown: Array


@dataclass(frozen=True, eq=False)
class Track:
    """A **sample** is a packet's position in the file, and a **frame** is its position on the screen."""

    read: Callable[[int, int], bytes]
    """Takes an offset and a length."""
    codec: str
    extradata: bytes
    description: bytes
    """The sample entry. Packets of tracks with equal descriptions can share a file."""
    ticks_per_second: int
    samples: Samples
    has_audio: bool
    matrix: bytes
    """How a player turns or mirrors the picture."""
    delay: int
    """By how many frames decoding runs ahead of showing."""

    def __len__(self) -> int:
        return len(self.sample_of)

    @property
    def size(self) -> Size:
        width, height = struct.unpack_from(">HH", self.description, 32)
        return height, width

    def with_tables(self, move: Callable[[Array], Array]) -> Track:
        """The same track, with each of its arrays where `move` puts it."""
        track = dataclasses.replace(self, samples=Samples(*map(move, self.samples)))
        vars(track).update((name, move(getattr(self, name))) for name in ("sample_of", "frame_of", "times", "start_of"))
        return track

    @property
    def bytes_in_memory(self) -> int:
        return 4096 + (64 * len(self) if self.samples.offsets.flags.writeable else 0)

    @property
    def is_rotated(self) -> bool:
        return self.matrix != UPRIGHT

    @cached_property
    def cuts(self) -> Array:
        """For each frame, and for the end: whether the samples part there, at a key frame, into before and after."""
        order = self.sample_of
        is_first_of_rest = order == np.minimum.accumulate(order[::-1])[::-1]
        is_cut = self.samples.is_key[order] & is_first_of_rest & (order == np.maximum.accumulate(order))
        return np.append(is_cut, order.max(initial=-1) == len(self.samples.sizes) - 1)

    @cached_property
    def sample_of(self) -> Array:
        order = np.argsort(self.samples.times, kind="stable")
        return np.asarray(order[self.samples.is_shown[order]])

    @cached_property
    def frame_of(self) -> Array:
        """-1 for a sample that is decoded only for the sake of others."""
        frames = np.full(len(self.samples.sizes), -1)
        frames[self.sample_of] = np.arange(len(self))
        return frames

    @cached_property
    def times(self) -> Array:
        """Of each frame, in ticks."""
        return np.asarray(self.samples.times[self.sample_of])

    @cached_property
    def start_of(self) -> Array:
        """For each frame, the sample at which decoding must start.

        It goes by time, since a frame that is shown before its key frame needs the group before, too.
        """
        keys = np.flatnonzero(self.samples.is_key)
        before = np.searchsorted(self.samples.times[keys], self.times, side="right")
        return np.asarray(np.concatenate([[0], keys])[before])


def read_track(file: BinaryIO, read: Callable[[int, int], bytes]) -> Track:
    """The first video track. `file` is used now, and `read` later, for the packets."""
    try:
        track = _parse(file, read)
    except DataError:
        raise
    except (struct.error, KeyError, IndexError, ValueError, StopIteration, av.FFmpegError):
        raise bad_video("corrupt: its index cannot be read") from None
    check_pixel_limit(track.size)
    return track


def _parse(file: BinaryIO, read: Callable[[int, int], bytes]) -> Track:
    file_size = file.seek(0, 2)
    movie = _find_movie(file, file_size)
    tracks = [dict(_boxes(body)) for name, body in _boxes(movie) if name == b"trak"]
    media = [dict(_boxes(track[b"mdia"])) for track in tracks]
    handlers = [bytes(own[b"hdlr"][8:12]) for own in media]
    number, about = handlers.index(b"vide"), dict(_boxes(movie))
    tables = dict(_boxes(dict(_boxes(media[number][b"minf"]))[b"stbl"]))
    name, entry = next(_boxes(tables[b"stsd"][8:]))
    # The bit rate differs from file to file, and would keep their packets apart.
    parts = {kind: body for kind, body in _boxes(entry[_ENTRY_HEADER - 8 :]) if kind != b"btrt"}
    description = box(name, entry[: _ENTRY_HEADER - 8], *(box(kind, body) for kind, body in parts.items()))
    rate = _timescale(media[number][b"mdhd"])
    known = next((kind for kind in _CODECS if kind in parts), None)
    samples = None
    if known and b"mvex" not in about:
        codec, extradata = _CODECS[known], bytes(parts[known])
        samples = _edited(_tabled(tables, file_size), tracks[number].get(b"edts"), rate / _timescale(about[b"mvhd"]))
    if samples is None:
        codec, extradata, samples = _demuxed(file)
    matrix = bytes(tracks[number][b"tkhd"][-44:-8])
    return Track(read, codec, extradata, description, rate, samples, b"soun" in handlers, matrix, _delay(tables))


def _delay(tables: dict[bytes, memoryview]) -> int:
    if len(tables.get(b"ctts", b"")) < 16 or len(tables[b"stts"]) < 16:
        return 0
    (offset,), (duration,) = (struct.unpack_from(">i", tables[name], 12) for name in (b"ctts", b"stts"))
    return int(np.clip(round(offset / max(1, duration)), 0, _MOST_DELAY))


def box(name: bytes, *parts: bytes | memoryview) -> bytes:
    return b"".join([struct.pack(">I", 8 + sum(map(len, parts))), name, *parts])


def _header(data: bytes | memoryview, rest: int) -> tuple[bytes, int, int]:
    """A box's name, and the sizes of its header and of all of it."""
    size, name = struct.unpack_from(">I4s", data)
    header, size = (16, struct.unpack_from(">Q", data, 8)[0]) if size == 1 else (8, size or rest)
    return name, header, size


def _find_movie(file: BinaryIO, file_size: int) -> memoryview:
    position = 0
    while position + 8 <= file_size:
        file.seek(position)
        name, header, size = _header(file.read(16), file_size - position)
        if name == b"moov" and header <= size <= min(limits.METADATA_BYTES, file_size - position):
            file.seek(position + header)
            return memoryview(file.read(size - header))
        position += max(size, header)
    raise bad_video("corrupt or cut short, or is no MP4 file: it has no index")


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        name, header, size = _header(data, len(data))
        yield name, data[header:size]
        data = data[max(size, header) :]


def _timescale(header: memoryview) -> int:
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0]) or 1


def _table(body: memoryview, columns: int = 1, dtype: str = ">u4") -> Array:
    (count,) = struct.unpack_from(">I", body, 4)
    return np.frombuffer(body, dtype, count * columns, 8).astype(np.int64).reshape(count, columns).T


def _expand(runs: Array, values: Array, count: int) -> Array:
    if runs.sum() != count:
        raise ValueError("the tables differ in length")
    return np.repeat(values, runs)


def _tabled(tables: dict[bytes, memoryview], file_size: int) -> Samples:
    same_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    if same_size * count > file_size:
        raise ValueError("more samples than bytes")
    sizes = np.full(count, same_size) if same_size else _table(tables[b"stsz"][4:])[0]
    chunk_offsets = _table(tables[b"co64"], dtype=">u8")[0] if b"co64" in tables else _table(tables[b"stco"])[0]
    first_chunks, lengths, _ = _table(tables[b"stsc"], 3)
    lengths = _expand(np.diff(first_chunks, append=len(chunk_offsets) + 1), lengths, len(chunk_offsets))
    before = np.cumsum(sizes) - sizes
    offsets = before + _expand(lengths, chunk_offsets - before[np.cumsum(lengths) - lengths], count)
    runs, values = _table(tables[b"stts"], 2)
    durations = _expand(runs, values, count)
    times = np.cumsum(durations) - durations
    if b"ctts" in tables:
        runs, values = _table(tables[b"ctts"], 2, ">i4")
        times += _expand(runs, values, count)
    is_key = np.full(count, b"stss" not in tables)
    if b"stss" in tables:
        is_key[_table(tables[b"stss"])[0] - 1] = True
    return Samples(offsets, sizes, times, is_key, np.ones(count, bool))


def _edited(samples: Samples, edts: memoryview | None, ticks_per_movie_tick: float) -> Samples | None:
    """Apply the usual edit list, which only moves the first frame to time 0. None for any other."""
    if edts is None or not len(samples.times):
        return samples
    edits = dict(_boxes(edts))[b"elst"]
    count, duration, start = struct.unpack_from(">IQq" if edits[0] else ">IIi", edits, 4)
    times = samples.times - start
    shows_all = count == 1 and times.min() == 0 and times.max() < duration * ticks_per_movie_tick
    return samples._replace(times=times) if shows_all else None


def _demuxed(file: BinaryIO) -> tuple[str, bytes, Samples]:
    """The slow way, for fragments, real edits and other codecs."""
    file.seek(0)
    with av.open(file, "r", format="mp4") as container:
        stream = container.streams.video[0]
        rows = [(p.pos, p.size, p.pts, p.is_keyframe, not p.is_discard) for p in container.demux(stream) if p.size]
        offsets, sizes, times, is_key, is_shown = np.array(rows, np.int64).reshape(-1, 5).T
        context = stream.codec_context
        samples = Samples(offsets, sizes, times, is_key.astype(bool), is_shown.astype(bool))
        return context.codec.canonical_name, context.extradata or b"", samples
