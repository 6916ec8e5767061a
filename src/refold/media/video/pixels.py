"""Between a codec's frames and arrays."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from refold.data.values import Array

_HIGHEST_CODE = 4095
# From release 17 on, PyAV follows a frame's colour tags, and starts threads for each conversion unless told otherwise.
_FOLLOWS_TAGS = int(av.__version__.split(".")[0]) >= 17
_NO_THREADS: dict[str, Any] = {"threads": 1} if _FOLLOWS_TAGS else {}
# FFmpeg's numbers for colour spaces and ranges. Untagged video is taken for BT.601 of limited range.
_BT601, _FULL_RANGE = 5, 2
_LIKE_BT601 = (2, 5, 6)
_of_thread = threading.local()


def reformat(frame: av.VideoFrame, pixel_format: str, **colours: Any) -> av.VideoFrame:
    """Setting a conversion up takes longer than running it, so each thread keeps its own."""
    converters = vars(_of_thread)
    name = f"{frame.format.name} {frame.width} {frame.height} {pixel_format} {colours}"
    if name not in converters:
        if len(converters) >= 16:
            converters.clear()
        converters[name] = VideoReformatter()
    converted: av.VideoFrame = converters[name].reformat(frame, format=pixel_format, **colours, **_NO_THREADS)
    return converted


def colours_of(frame: av.VideoFrame) -> Array:
    is_usual = frame.colorspace in _LIKE_BT601 and frame.color_range != _FULL_RANGE
    if _FOLLOWS_TAGS or is_usual or frame.format.is_rgb:
        return reformat(frame, "rgb24").to_ndarray()
    # PyAV 15 and 16 apply a colour space and a range only where the source's differ from the destination's.
    tags = {"src_colorspace": frame.colorspace, "dst_colorspace": _BT601, "src_color_range": frame.color_range}
    return reformat(frame, "rgb24", **tags).to_ndarray()


def frame_of_colours(pixels: Array) -> av.VideoFrame:
    return reformat(av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24"), "yuv420p")


@dataclass(frozen=True)
class DepthCodes:
    """LeRobot's depth video, whose 12-bit codes are spaced evenly or by the logarithm. The options are in metres."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    def __post_init__(self) -> None:
        if not self.depth_min < self.depth_max or (self.use_log and self.depth_min + self.shift <= 0):
            raise ValueError("the range of depths is empty")

    @cached_property
    def _line(self) -> tuple[float, float]:
        """The value of code 0 and the step between codes, before any exponential."""
        low, high = (math.log(end + self.shift) if self.use_log else end for end in (self.depth_min, self.depth_max))
        return low, (high - low) / _HIGHEST_CODE

    @cached_property
    def _millimetres(self) -> Array:
        # In float32, as lerobot does it, so that a value near a half rounds the same way.
        values = np.arange(_HIGHEST_CODE + 1, dtype=np.float32) * np.float32(self._line[1]) + np.float32(self._line[0])
        if self.use_log:
            values = np.exp(values, dtype=np.float64).astype(np.float32) - np.float32(self.shift)
        metres = values.clip(np.float32(self.depth_min), np.float32(self.depth_max))
        return np.asarray(np.rint(metres * np.float32(1000)).clip(0, 65535), np.uint16)

    def depth_of(self, frame: av.VideoFrame) -> Array:
        """In millimetres."""
        return np.asarray(self._millimetres.take(_plane(reformat(frame, "gray12le")), mode="clip")[..., None])

    def frame_of(self, metres: Array) -> av.VideoFrame:
        values = np.nan_to_num(metres).clip(self.depth_min, self.depth_max)
        codes = ((np.log(values + self.shift) if self.use_log else values) - self._line[0]) / self._line[1]
        frame = av.VideoFrame(metres.shape[1], metres.shape[0], "gray12le")
        _plane(frame)[:] = np.rint(codes).reshape(metres.shape[:2])
        return frame


def _plane(frame: av.VideoFrame) -> Array:
    plane: Any = frame.planes[0]
    return np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)[: frame.height, : frame.width]
