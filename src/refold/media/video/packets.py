"""What can be told about packets from their framing: NAL units in H.264 and HEVC, and OBUs in AV1."""

from __future__ import annotations

import numpy as np

from refold.data.values import Array
from refold.media.video.track import Track

_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}


def _length_size(track: Track) -> int:
    return (track.extradata[_LENGTH_SIZE_AT[track.codec]] & 3) + 1


def starts_afresh(track: Track, sample: int) -> bool:
    """Whether a key frame resets the decoder, so that it can follow any other video. That of an open group does not."""
    if track.codec not in _LENGTH_SIZE_AT:
        return True
    data = track.read(int(track.samples.offsets[sample]), int(track.samples.sizes[sample]))
    position, width = 0, _length_size(track)
    while position + width < len(data):
        header = data[position + width]
        if (header & 31 == 5) if track.codec == "h264" else (16 <= header >> 1 <= 20):
            return True
        position += width + int.from_bytes(data[position : position + width], "big")
    return False


def is_well_formed(track: Track, data: bytes, sizes: Array) -> bool:
    """Whether each of these consecutive packets is filled exactly by its units. All are walked at once."""
    if track.codec != "av1" and track.codec not in _LENGTH_SIZE_AT:
        return True
    octets, ends = np.frombuffer(data, np.uint8), np.cumsum(sizes)
    positions = ends - sizes
    while len(positions):
        heads = octets.take(positions[:, None] + np.arange(7), mode="clip").astype(np.int64)
        valid, lengths = _obus(heads, ends - positions) if track.codec == "av1" else _nals(heads, _length_size(track))
        positions = positions + lengths
        if not valid.all() or (positions > ends).any():
            return False
        positions, ends = positions[positions < ends], ends[positions < ends]
    return True


def _nals(heads: Array, width: int) -> tuple[Array, Array]:
    lengths = heads[:, :width] @ (256 ** np.arange(width - 1, -1, -1))
    return (lengths > 0) & (heads[:, width] < 128), width + lengths


def _obus(heads: Array, left: Array) -> tuple[Array, Array]:
    first = heads[:, 0]
    kind, is_extended, has_size = first >> 3, first >> 2 & 1, first & 2 > 0
    digits = np.where(is_extended[:, None], heads[:, 2:], heads[:, 1:-1])
    last = (digits < 128).argmax(axis=1)
    size = ((digits & 127) << 7 * np.arange(5)).cumsum(axis=1)[np.arange(len(last)), last]
    valid = ((kind >= 1) & (kind <= 8)) | (kind == 15)
    return valid, np.where(has_size, 2 + is_extended + last + size, left)
