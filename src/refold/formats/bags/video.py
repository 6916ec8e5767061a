"""A topic of compressed video as a track, whose packets a rewrite can copy."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av

from refold.data.field import Field
from refold.data.values import Frames
from refold.errors import DataError
from refold.formats.bags.container import TemporaryFolder, corrupt
from refold.media.video.decoding import Decoders
from refold.media.video.pixels import DepthCodes
from refold.media.video.track import Track, read_track

FORMATS = {"h264": "h264", "h265": "hevc", "hevc": "hevc", "av1": "av1"}
_NAL_UNIT = re.compile(rb"\x00\x00\x01(.)", re.DOTALL)
_HEAD_BYTES = 4096
_TICK = Fraction(1, 30)  # Frames are found by their order, so any rate will do.


def codec_of(said: str) -> str:
    if said.lower() not in FORMATS:
        raise DataError(f"refold does not read video in {said!r}. Leave the topic out.")
    return FORMATS[said.lower()]


def is_key_frame(data: bytes, codec: str) -> bool:
    if codec == "av1":  # A sequence header comes first, or after the two bytes that start every frame.
        return any(header >> 3 == 1 for header in (data[:3:2] if data[:2] == b"\x12\0" else data[:1]))
    headers = (unit[1][0] for unit in _NAL_UNIT.finditer(data, 0, _HEAD_BYTES))
    return any(header & 31 == 5 if codec == "h264" else 16 <= header >> 1 <= 21 for header in headers)


def track_of(codec: str, packets: Callable[[], Iterable[bytes]]) -> Track:
    """They go into an MP4 file, which lasts as long as the track does."""
    scratch, name = TemporaryFolder(), "video.mp4"
    try:
        _mux(codec, packets, str(scratch.folder / name))
    except (av.FFmpegError, IndexError) as error:
        raise corrupt(f"its packets are not {codec} ({error})") from None
    with (scratch.folder / name).open() as file:
        return read_track(file, lambda start, length: (scratch.folder / name).read(start, length))


def _mux(codec: str, packets: Callable[[], Iterable[bytes]], path: str) -> None:
    first = next(iter(packets()))
    with av.open(io.BytesIO(first), "r", format="obu" if codec == "av1" else codec) as source:
        template = source.streams.video[0]
        shown = _order_shown(template, packets()) if template.codec_context.has_b_frames else None
        delay = max((number - place for number, place in enumerate(shown or ())), default=0)
        with av.open(path, "w", format="mp4", options={"use_editlist": "0"}) as container:
            stream = container.add_stream_from_template(template, opaque=True)
            stream.time_base = _TICK
            for number, data in enumerate(packets()):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, _TICK, is_key_frame(data, codec)
                packet.dts, packet.pts, packet.duration = number, delay + (shown[number] if shown else number), 1
                container.mux(packet)


def _order_shown(template: Any, packets: Iterable[bytes]) -> Sequence[int]:
    """Each packet's place on the screen. The messages should have no B-frames, and say nothing of that order."""
    decoder, shown, count = av.CodecContext.create(template.codec_context.name, "r"), [], 0
    for count, data in enumerate(packets, 1):
        packet = av.Packet(data)
        packet.pts = count - 1
        shown += [frame.pts for frame in decoder.decode(packet)]
    shown += [frame.pts for frame in decoder.decode(None)]
    if sorted(shown) != list(range(count)):
        raise corrupt("some of its video's frames cannot be decoded")
    return sorted(range(count), key=shown.__getitem__)


@dataclass(eq=False)
class TopicVideo:
    field: Field
    track: Track
    frames: Frames
    place: Mapping[str, Any]
    decoders: Decoders
    length: int = 0
    codes: DepthCodes | None = None

    def __post_init__(self) -> None:
        self.length = len(self.frames)

    def read_stats(self) -> None:
        return None

    def find(self) -> tuple[Track, Frames, int]:
        return self.track, self.frames, len(self.track.samples.sizes) - 1
