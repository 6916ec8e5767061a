"""Decode JPEG, and tell what libjpeg only warns of, such as stray bytes, from a picture that is damaged.

libjpeg reports its first warning alone, so a harmless one would hide a later cut. A file that it objects to is
therefore tidied and decoded again, and stray bytes that remain among the coded blocks are examined.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from refold.data.field import Size
from refold.data.values import Array
from refold.errors import warn

Bytes = bytes | memoryview

_END = b"\xff\xd9"
_SCAN, _JFIF, _ADOBE = 0xDA, 0xE0, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = (0xC0, 0xC1, 0xC9)
_RESTARTS = range(0xD0, 0xD8)
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes")
_OUT_OF_DATA = "premature end of data segment"
_BYTES_READ_AHEAD = 16  # libjpeg does not count the stray bytes that are in its bit buffer already.
_FILLER = b"\x5a" * 64


class _Tidied(NamedTuple):
    data: bytes
    runs: list[range]
    """Where the coded blocks lie: one run for each scan, or for each of its restart intervals."""


def size_of(data: Bytes) -> Size:
    import simplejpeg

    try:
        height, width = simplejpeg.decode_jpeg_header(data)[:2]
    except ValueError:
        height, width = simplejpeg.decode_jpeg_header(_tidy(data).data)[:2]
    return height, width


def has_end(data: Bytes) -> bool:
    """Whether an end marker follows the last scan, with or without bytes after it."""
    return bytes(data[-2:]) == _END or (whole := bytes(data)).rfind(_END) > whole.rfind(b"\xff\xda")


def decode(data: Bytes, key: str, colours: str, into: Array | None = None) -> Array:
    """Stray bytes change no pixel. Damage raises ValueError."""
    try:
        return _decode(data, colours, into)
    except ValueError:
        tidied = _tidy(data)
    try:
        return _decode(tidied.data, colours, into)
    except ValueError as error:
        warning = str(error)
    if not _STRAY_BYTES.search(warning) or not tidied.runs:
        raise ValueError(warning)
    run, stray = _first_stray_bytes(tidied, warning)
    is_padding = len(set(tidied.data[stray.start : stray.stop])) <= 1
    if not is_padding and not _blocks_end_cleanly(tidied.data, run, stray):
        raise ValueError("its blocks end too early")
    if run is not tidied.runs[-1] and not _no_run_is_short(tidied):
        raise ValueError("some of its blocks are missing")
    if not is_padding:  # JPEG has no checksum, and damaged blocks may happen to end as sound ones do.
        warn(
            f"a JPEG image of {key!r} has stray bytes after its pixels. It is read as Pillow and TensorFlow read it. "
            "Some cameras write such bytes, but damage can leave them too, so look at a few frames.",
            field=key,
        )
    return _decode(tidied.data, colours, into, strict=False)


def _decode(data: Bytes, colours: str, into: Array | None = None, *, strict: bool = True) -> Array:
    import simplejpeg

    pixels: Array = simplejpeg.decode_jpeg(data, colours, fastdct=True, fastupsample=False, buffer=into, strict=strict)
    return pixels


def _tidy(data: Bytes) -> _Tidied:
    """Without the bytes between segments and after the end, and with headers that say what libjpeg would assume."""
    tidy, runs = bytearray(data[:2]), []
    position, frame, channels, transform_at = 2, 0, 0, None
    restarts: int | None = None  # So far in this scan. None outside a scan.
    while found := _MARKER.search(data, position):
        marker = found[0][1]
        if restarts is not None:
            blocks = bytes(data[position : found.start()]).rstrip(b"\xff")
            runs.append(range(len(tidy), len(tidy) + len(blocks)))
            tidy += blocks
        position = found.end()
        if found[0] == _END:
            tidy += _END
            break
        if marker in _RESTARTS and restarts is not None:
            if marker != _RESTARTS[restarts % 8]:
                raise ValueError("its restart markers are out of order")
            tidy += found[0]
            restarts += 1
        elif marker not in _RESTARTS:
            stop = position + max(2, int.from_bytes(data[position : position + 2], "big"))
            segment = bytearray(data[found.start() : stop])
            position, restarts = stop, 0 if marker == _SCAN else None
            if marker in _FRAMES and len(segment) > 9:
                frame, channels = marker, segment[9]
            elif marker == _SCAN and frame in _SEQUENTIAL_FRAMES:
                segment[-3:] = (0, 63, 0)  # Only a progressive scan may hold less than every bit of every coefficient.
            elif marker == _JFIF and segment[4:9] == b"JFIF\0":
                segment[9:10] = b"\1"  # The major revision.
            elif marker == _ADOBE and segment[4:9] == b"Adobe" and len(segment) > 15:
                transform_at = len(tidy) + 15
            elif marker > _JFIF:  # Such as a colour profile, which is never applied and may be malformed.
                continue
            tidy += segment
    else:
        raise ValueError("it is cut short")
    if transform_at and tidy[transform_at]:
        tidy[transform_at] = 2 if channels == 4 else 1
    return _Tidied(bytes(tidy), runs)


def _first_stray_bytes(tidied: _Tidied, warning: str) -> tuple[range, range]:
    """The first run that has bytes left over, and where they lie."""
    data, runs = tidied
    first = bisect_left(runs, True, hi=len(runs) - 1, key=lambda run: "extraneous" in _warning(data[: run.stop]))
    run = runs[first]
    found = _STRAY_BYTES.search(warning if run is runs[-1] else _warning(data[: run.stop]))
    return run, range(max(run.start, run.stop - int(found[1])), run.stop) if found else run


def _blocks_end_cleanly(data: bytes, run: range, stray: range) -> bool:
    """Damage can make the blocks end early, which leaves bytes over too. But an encoder fills its last byte with ones.

    So there is damage if the lowest zero of the last byte that is decoded makes no difference.
    """
    stops = range(max(run.start + 1, stray.start - _BYTES_READ_AHEAD), run.stop + 1)
    stop = stops[bisect_left(stops, True, hi=len(stops) - 1, key=lambda at: _OUT_OF_DATA not in _warning(data[:at]))]
    if data[stop - 2 : stop] == b"\xff\x00":  # How a byte of ones is written.
        return True
    last = data[stop - 1] | (data[stop - 1] + 1)
    changed = data[: stop - 1] + (b"\xff\x00" if last >= 0xFF else bytes([last]))
    return _warning(changed) != _warning(data[:stop]) or not _same_pixels(changed + _END, data[:stop] + _END)


def _no_run_is_short(tidied: _Tidied) -> bool:
    """A run that lacks blocks would take them from bytes that are put after it, and so would a missing interval."""
    data, runs = tidied
    parts, position, restarts = [], 0, 0
    for run in runs:
        parts += [data[position : run.stop], _FILLER]
        position = run.stop
        if data[position + 1] in _RESTARTS:
            restarts += 1
        else:
            parts += [bytes([0xFF, _RESTARTS[restarts % 8]]), _FILLER]
            restarts = 0
    return _same_pixels(data, b"".join([*parts, data[position:]]))


def _warning(start: bytes) -> str:
    """libjpeg's first objection to a file that ends after these bytes. The smallest picture is the quickest."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(start + _END, "RGB", min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return ""


def _same_pixels(one: bytes, other: bytes) -> bool:
    # The buffers start unlike, so that a decoder which gives up after a warning is noticed.
    shape = (*size_of(one), 4)
    first = _decode(one, "RGBA", np.zeros(shape, np.uint8), strict=False)
    return np.array_equal(first, _decode(other, "RGBA", np.ones(shape, np.uint8), strict=False))
