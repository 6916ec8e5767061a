"""Video in MP4 files. PyAV decodes and encodes; the sample tables are read and written here, as arrays.

This module is light. The others import PyAV.
"""

from __future__ import annotations

from refold.data.field import Field

VIDEO_CODECS = ("av1", "h264", "hevc")
"""Those that refold encodes. It decodes whatever PyAV does."""
DEFAULT_CODEC = "av1"
DEFAULT_CRF = 30
DEFAULT_KEYFRAME_INTERVAL = 2
CRF_RANGES = {"av1": range(1, 64), "h264": range(52), "hevc": range(52)}


def is_video(field: Field) -> bool:
    return field.encoding not in (None, "jpeg", "png", "tiff", "zlib", "bytes", "json") and len(field.shape) in (2, 3)


def is_colour(field: Field) -> bool:
    return field.dtype == "uint8" and field.shape[2:] == (3,) and not field.channels_first


def is_distance(field: Field) -> bool:
    one_plane = len(field.shape) >= 2 and field.shape[2:] in ((), (1,)) and not field.channels_first
    return field.kind == "depth" and field.dtype in ("uint16", "float32") and one_plane
