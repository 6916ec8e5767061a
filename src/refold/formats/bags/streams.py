"""The messages of one topic as streams: values with the times at which they were taken."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refold.data.field import Field, Role, last_name
from refold.data.parts import VectorPart
from refold.data.roles import INSTRUCTION_NAMES
from refold.errors import DataError, warn
from refold.formats.bags import pictures, video
from refold.formats.bags.container import corrupt
from refold.formats.bags.messages import POSE_NAMES, Decoded, Leaf, bytes_in, frame_of, leaves, stamp_of
from refold.formats.bags.recording import Stored, plain_topic
from refold.media.video.track import Track

_HELD_BYTES = 16 << 10
_COMMAND = re.compile(r"(\b|_)(commands?|cmd|actions?|target|leader|master)(\b|_)")
PARTS = {
    POSE_NAMES: (VectorPart("pose", (0, 7), pose="quat_xyzw"),),
    POSE_NAMES[3:]: (VectorPart("rotation", (0, 4), rotation="quat_xyzw"),),
}


class Later(NamedTuple):
    """A large array, such as a point cloud, that stays in its message until it is wanted."""

    stored: Stored
    path: str
    shape: tuple[int, ...]
    dtype: Any

    def load(self) -> Any:
        return next(value for path, value, _ in leaves(self.stored.decode()) if path == self.path)


@dataclass(eq=False)
class Stream:
    topic: str
    key: str
    names: tuple[str, ...] | None = None
    log: list[int] = field(default_factory=list)
    stamps: list[int | None] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    """Arrays, texts, or for pictures their messages."""
    picture: Field | None = None
    track: Track | None = None
    role: Role | None = None
    is_subset: bool = False
    """Other streams hold the rest of its key's dimensions."""
    is_constant: bool = False
    """It says what holds for the whole recording, so its own times do not count."""

    def add(self, log: int, stamp: int | None, value: Any) -> None:
        self.log.append(log)
        self.stamps.append(stamp)
        self.values.append(value)


class Collector:
    """For a type of no special meaning: each of its numbers and texts, by field."""

    def __init__(self, topic: str) -> None:
        self.topic, self.key = topic, plain_topic(topic)
        self.frames: dict[str, None] = {}
        self._streams: dict[Any, Stream] = {}
        self._empty: dict[str, list[tuple[int, int | None]]] = {}
        self._joints: tuple[str, ...] = ()
        self._is_command = bool(_COMMAND.search(topic.lower()))

    def add(self, log: int, message: Decoded, stored: Stored) -> None:
        self.frames[frame_of(message)] = None
        try:
            self._add(log, stamp_of(message), message, stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise corrupt(f"a message of {self.topic} is no {stored.channel.type} ({error!r})") from None

    def _add(self, log: int, stamp: int | None, message: Decoded, stored: Stored) -> None:
        for path, value, names in self._in_first_order(message):
            if not isinstance(value, str) and not value.size:
                self._empty.setdefault(path, []).append((log, stamp))
                continue
            if path not in self._streams:
                self._streams[path] = Stream(self.topic, f"{self.key}/{path}", names, role=self._role(path, value))
            if not isinstance(value, str):  # A view would keep its whole chunk.
                is_large = value.nbytes > _HELD_BYTES and not self._joints
                value = Later(stored, path, value.shape, value.dtype) if is_large else value.copy()
            self._streams[path].add(log, stamp, value)

    def _in_first_order(self, message: Decoded) -> Iterator[Leaf]:
        """A trajectory, or a controller's state, names its joints once for all its lists."""
        own = message.get("joint_names")
        if not isinstance(own, list) or not own:
            yield from leaves(message)
            return
        self._joints = first = self._joints or tuple(own)
        if sorted(own) != sorted(first):
            raise DataError(f"the messages of {self.topic} name different joints. Leave the topic out.")
        order = [own.index(name) for name in first]
        for path, value, names in leaves({**message, "joint_names": list(first)}):
            is_by_joint = not names and np.shape(value)[-1:] == (len(own),) and "time_from_start" not in path
            yield (path, value[..., order], first) if is_by_joint else (path, value, names)

    def _role(self, path: str, value: Any) -> Role | None:
        if isinstance(value, str):
            return "instruction" if last_name(self.key) in (*INSTRUCTION_NAMES, "prompt") and path == "data" else None
        is_command = self._is_command and re.fullmatch(r"data|pose|position|(twist/)?(linear|angular)", path)
        return "action" if is_command else None

    def streams(self) -> Iterator[Stream]:
        for path, stream in self._streams.items():
            # A list that is sometimes empty is so at those times, and does not keep its last items.
            for log, stamp in (
                each for own, times in self._empty.items() if f"{path}/".startswith(f"{own}/") for each in times
            ):
                first = stream.values[0]
                stream.add(log, stamp, "[]" if isinstance(first, str) else np.empty((0, *first.shape[1:]), first.dtype))
            yield stream


class _Joints(Collector):
    """Publishers choose their own order, and several may share a topic, each with some of the joints."""

    def _add(self, log: int, stamp: int | None, message: Decoded, stored: Stored) -> None:
        names = tuple(message["name"])
        for member in ("position", "velocity", "effort"):
            if not len(values := np.array(message.get(member, ()), np.float64)):
                continue
            if names and (len(values) != len(names) or len(set(names)) < len(names)):
                raise DataError(
                    f"a message of {self.topic} has {len(values)} values of {member} for {len(set(names))} different "
                    "names, so they cannot be matched. Leave the topic out."
                )
            if (member, names) not in self._streams:
                role: Role | None = ("action" if self._is_command else "state") if member == "position" else None
                self._streams[member, names] = Stream(self.topic, f"{self.key}/{member}", names or None, role=role)
            self._streams[member, names].add(log, stamp, values)

    def streams(self) -> Iterator[Stream]:
        """One for each set of joints that always come together."""
        sources: dict[tuple[str, str], list[Stream]] = {}
        for stream in self._streams.values():
            yield from [] if stream.names else [stream]
            for name in stream.names or ():
                sources.setdefault((stream.key, name), []).append(stream)
        together: dict[tuple[Stream, ...], list[str]] = {}
        for (_, name), carriers in sources.items():
            together.setdefault(tuple(carriers), []).append(name)
        for own, names in together.items():
            is_subset = sum(other[0].key == own[0].key for other in together) > 1
            joined = Stream(self.topic, own[0].key, tuple(names), role=own[0].role, is_subset=is_subset)
            for stream in own:
                joined.log += stream.log
                joined.stamps += stream.stamps
                joined.values += list(np.array(stream.values)[:, [(stream.names or ()).index(name) for name in names]])
            yield joined


class _Pictures(Collector):
    def _add(self, log: int, stamp: int | None, message: Decoded, stored: Stored) -> None:
        if not self._streams:
            self._streams[0] = Stream(self.topic, self.key, picture=pictures.field_of(self.key, message))
        self._streams[0].add(log, stamp, stored)

    def streams(self) -> Iterator[Stream]:
        return iter(self._streams.values())


class _Video(Collector):
    _early = 0

    def _add(self, log: int, stamp: int | None, message: Decoded, stored: Stored) -> None:
        self._codec = video.codec_of(message["format"])
        if self._streams or video.is_key_frame(bytes_in(message).tobytes(), self._codec):
            self._streams.setdefault(0, Stream(self.topic, self.key)).add(log, stamp, stored)
        else:
            self._early += 1

    def streams(self) -> Iterator[Stream]:
        if not self._streams:
            raise corrupt(f"{self.topic} has no key frame")
        stream = self._streams[0]
        if self._early:
            file = stream.values[0].container.origin
            warn(f"{file}: {self._early} frames of {self.topic} come before its first key frame, and are left out.")
        stream.track = video.track_of(self._codec, lambda: (bytes_in(own.decode()).tobytes() for own in stream.values))
        stream.picture = Field(self.key, "image", "uint8", (*stream.track.size, 3), self._codec)
        # The track has its frames in the order in which they are shown, which is that of their times.
        stream.log, stream.values = sorted(stream.log), list(range(len(stream.track)))
        stream.stamps = stream.stamps if None in stream.stamps else sorted(stream.stamps)  # type: ignore[type-var]
        yield stream


class _CameraInfo(Collector):
    def _add(self, log: int, stamp: int | None, message: Decoded, stored: Stored) -> None:
        shapes = {"k": (3, 3), "r": (3, 3), "p": (3, 4)}
        matrices = {name: own for name, own in message.items() if name.lower() in shapes and len(own)}
        shaped = {name: np.reshape(own, shapes[name.lower()]).astype(np.float64) for name, own in matrices.items()}
        super()._add(log, stamp, message | shaped, stored)

    def streams(self) -> Iterator[Stream]:
        for stream in super().streams():
            stream.is_constant = all(np.array_equal(value, stream.values[0]) for value in stream.values)
            yield stream


_COLLECTORS = {
    "JointState": _Joints,
    **dict.fromkeys(("Image", "RawImage", "CompressedImage"), _Pictures),
    "CompressedVideo": _Video,
    **dict.fromkeys(("CameraInfo", "CameraCalibration"), _CameraInfo),
}
_STANDARD = ("sensor_msgs", "foxglove")


def collector_for(topic: str, type_name: str, first: Decoded) -> Collector:
    """A type of one's own may have a standard one's name, and other fields."""
    collector = _COLLECTORS.get(last_name(type_name), Collector) if type_name.startswith(_STANDARD) else Collector
    is_video = collector is _Pictures and first.get("format") in video.FORMATS
    return (_Video if is_video else collector)(topic)


def is_camera_info(type_name: str) -> bool:
    return _COLLECTORS.get(last_name(type_name)) is _CameraInfo


def worth_choosing(types: Sequence[str]) -> list[bool]:
    """For a first command: which topics hold what a policy usually learns from."""
    usual = (*_COLLECTORS, "PoseStamped", "Float64MultiArray", "Float32MultiArray")
    return [last_name(name) in usual for name in types]
