"""Encode frames as a small MP4 file. Each encoder has one thread, so its bytes do not depend on the machine's cores."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import av
import numpy as np

from refold.clock import as_fraction
from refold.data.field import Size
from refold.errors import UsageError
from refold.media.video.pixels import reformat
from refold.utils.threads import same_scheduling

AV1_PRESET = 12
_FASTEST = 240  # SVT-AV1 takes no higher rate. Joining the packets stamps them with the true one.
_ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265"}
# SVT-AV1 and x265 fill global tables as they start.
_starting = threading.Lock()


class Pixels(NamedTuple):
    """What a decoded frame's planes mean, in FFmpeg's names and numbers."""

    format: str
    colorspace: int
    color_range: int


class Settings(NamedTuple):
    codec: str
    size: Size
    fps: float
    crf: int
    keyframe_interval: int
    is_depth: bool
    exact: Pixels | None = None
    """Frames of this kind are to be kept to the bit."""

    @property
    def pixel_format(self) -> str:
        return self.exact.format if self.exact else "gray12le" if self.is_depth else "yuv420p"

    def objection(self) -> str | None:
        """Why the codec cannot take this size, if it cannot."""
        if _ENCODERS[self.codec] not in av.codecs_available:
            raise UsageError(f"this build of PyAV cannot encode {self.codec}. Upgrade it, or `encode` another format.")
        is_odd = any(side % 2 for side in self.size)
        if is_odd and self.codec != "av1" and not self.is_depth:
            return "it needs even sides"
        if is_odd or min(self.size) < 64 or max(self.size) > 2160:
            # The limits differ between builds of the encoders, so this one is asked. At the smallest sizes
            # SVT-AV1 starts, but has no room for a frame with any detail.
            noise = np.random.default_rng(0).integers(0, 256, (*self.size, 3), np.uint8)
            try:
                encode([av.VideoFrame.from_ndarray(noise, "rgb24")] if min(self.size) < 64 else [], self)
            except av.FFmpegError:
                return "its encoder refuses that size"
        return None

    def options(self) -> dict[str, str]:
        options = {"g": str(self.keyframe_interval), "crf": str(self.crf)}
        if self.exact and self.codec == "h264":
            return {"g": options["g"], "qp": "0", "preset": "veryfast"}
        if self.codec == "av1":
            options.update({"preset": str(AV1_PRESET), "svtav1-params": "lp=1" + ":lossless=1" * bool(self.exact)})
        elif self.codec == "hevc":
            # With closed groups every key frame is a place to cut. With B-frames torchcodec seeks to wrong frames.
            # lerobot's merge decodes all files by the first one's headers, so our depth video must have its headers.
            # They allow B-frames, for which groups of two leave no room, and wavefronts, which need a pool.
            headers = "pools=1" if self.is_depth and self.keyframe_interval == 2 else "pools=none:bframes=0"
            own = f"log-level=none:{headers}:info=0:open-gop=0:lossless={self.is_depth or bool(self.exact):d}"
            # In a picture that is one block wide, x265 gets a few pixels wrong, and others from run to run.
            block = next((side for side in (64, 32) if side < self.size[1] and side <= self.size[0]), 16)
            if self.size[1] <= 48:  # In a picture this narrow, x265's cutree writes past the end of a buffer.
                own += ":cutree=0"
            options["x265-params"] = f"{own}:ctu={block}"
        return options


def exact_settings(frame: av.VideoFrame, settings: Settings) -> Settings | None:
    """Those that keep such frames to the bit. It is tried, since not every build of an encoder can."""
    settings = settings._replace(exact=Pixels(frame.format.name, frame.colorspace, frame.color_range))
    try:
        with av.open(io.BytesIO(encode([frame], settings)), "r") as container:
            (decoded,) = container.decode(video=0)
    except (av.FFmpegError, ValueError):
        return None
    shown = (reformat(own, "rgb48le").to_ndarray().tobytes() for own in (frame, decoded))
    return settings if len(set(shown)) == 1 else None


def encode(frames: Iterable[av.VideoFrame], settings: Settings) -> bytes:
    os.environ.setdefault("SVT_LOG", "1")  # Errors only, in place of a banner for each encoder.
    file, rate = io.BytesIO(), as_fraction(min(settings.fps, _FASTEST))
    with av.open(file, "w", format="mp4", options={"use_editlist": "0"}) as container:
        stream: Any = container.add_stream(_ENCODERS[settings.codec], rate, settings.options())
        stream.height, stream.width = settings.size
        stream.pix_fmt = settings.pixel_format
        stream.codec_context.thread_count = 1
        if settings.exact:
            stream.codec_context.colorspace, stream.codec_context.color_range = settings.exact[1:]
        # For root, SVT-AV1 takes the highest real-time priority, which starves all else: Ray's heartbeats, even sshd.
        with _starting, same_scheduling():
            container.start_encoding()
        try:
            for number, frame in enumerate(frames):
                frame.pts, frame.time_base = number, 1 / rate
                frame.pict_type = av.video.frame.PictureType.NONE
                container.mux(_timed(stream.encode(frame), settings))
        finally:  # SVT-AV1 complains about a stream that was not ended.
            container.mux(_timed(stream.encode(), settings))
    return file.getvalue()


def _timed(packets: list[Any], settings: Settings) -> list[Any]:
    """Of a video with under three frames, x265 takes the decoding times from stray memory. Ours has no B-frames."""
    for packet in packets if settings.codec == "hevc" else ():
        packet.dts = packet.pts
    return packets
