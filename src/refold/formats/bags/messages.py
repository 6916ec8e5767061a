"""Messages of any encoding as dicts, and those as flat values."""

from __future__ import annotations

import base64
import functools
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from refold.errors import DataError, RefoldError, require
from refold.formats.bags import ros_messages
from refold.formats.bags.container import ZSTD_MAGIC, Channel, corrupt, inflate
from refold.utils import limits

Decoded = dict[str, Any]

POSE_NAMES = ("x", "y", "z", "qx", "qy", "qz", "qw")
_XYZ, _XYZW = frozenset("xyz"), frozenset("xyzw")
_POSES = (("position", "orientation"), ("translation", "rotation"))
_SECONDS, _NANOSECONDS = ("sec", "secs", "seconds"), ("nanosec", "nsec", "nsecs", "nanos")
# By the numbers of protobuf's C++ types. 8 is an enum.
_PROTOBUF_DTYPES = {1: "int32", 2: "int64", 3: "uint32", 4: "uint64", 5: "float64", 6: "float32", 7: "bool", 8: "int32"}


@functools.lru_cache(maxsize=256)
def _decoder(channel: Channel) -> Callable[[Any], Any]:
    if channel.encoding in ("cdr", "ros1"):
        return ros_messages.decoder_of(channel)
    if channel.encoding == "json":
        return lambda data: json.loads(bytes(data))
    if channel.encoding == "protobuf":
        return _protobuf_decoder(channel)
    raise DataError(f"refold does not read the encoding {channel.encoding!r}. Leave the topic out.")


def decode(channel: Channel, data: Any) -> Decoded:
    if channel.encoding == "cdr" and bytes(data[:4]) == ZSTD_MAGIC:  # A bag may compress each message.
        data = inflate(data, "zstd", limits.RECORD_BYTES)
    try:
        message = _decoder(channel)(data)
    except RefoldError:
        raise
    except (struct.error, ValueError, LookupError, RecursionError) as error:
        raise corrupt(f"a message is no {channel.type or 'JSON'} ({error})") from None
    return message if isinstance(message, dict) else {"data": message}


def _protobuf_decoder(channel: Channel) -> Callable[[Any], Any]:
    require("google.protobuf", "ros")
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

    try:
        files = descriptor_pb2.FileDescriptorSet.FromString(channel.definition).file
        made = message_factory.GetMessages(list(files), descriptor_pool.DescriptorPool())[channel.type]
    except (message.Error, TypeError, KeyError):
        raise DataError(f"the definition of {channel.type} cannot be read. Leave the topic out.") from None

    def read(data: Any) -> Any:
        try:
            return _from_protobuf(made.FromString(bytes(data)))
        except message.Error as error:
            raise ValueError(error) from None

    return read


def _from_protobuf(message: Any, above: tuple[str, ...] = ()) -> Decoded:
    """With the values that equal their defaults, which protobuf does not write."""
    values: Decoded = {}
    above = (*above, message.DESCRIPTOR.full_name)
    for field in message.DESCRIPTOR.fields:
        value, inner = getattr(message, field.name), field.message_type
        is_list = hasattr(value, "extend")
        if inner is None and field.cpp_type in _PROTOBUF_DTYPES:
            values[field.name] = np.array(list(value) if is_list else value, _PROTOBUF_DTYPES[field.cpp_type])[()]
        elif inner is None:
            values[field.name] = (
                list(value) if is_list else np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
            )
        elif inner.GetOptions().map_entry:
            items = ((str(key), value[key]) for key in sorted(value))
            values[field.name] = {
                key: _from_protobuf(own, above) if hasattr(own, "DESCRIPTOR") else own for key, own in items
            }
        elif is_list:
            values[field.name] = [_from_protobuf(own, above) for own in value]
        elif message.HasField(field.name) or inner.full_name not in above:
            values[field.name] = _from_protobuf(value, above)
    return values


def bytes_in(message: Decoded) -> Any:
    """A picture's `data`, which JSON holds as base64."""
    data = message["data"]
    return np.frombuffer(base64.b64decode(data), np.uint8) if isinstance(data, str) else np.asarray(data, np.uint8)


def stamp_of(message: Decoded) -> int | None:
    """ROS has it in the header, and Foxglove as `timestamp`."""
    header = message.get("header")
    stamp = header.get("stamp") if isinstance(header, dict) else message.get("timestamp")
    if not isinstance(stamp, dict):
        return None
    seconds, rest = (next((stamp[name] for name in names if name in stamp), None) for names in (_SECONDS, _NANOSECONDS))
    return None if seconds is None else int(seconds) * 10**9 + int(rest or 0)


def frame_of(message: Decoded) -> str:
    header = message.get("header")
    return str((header if isinstance(header, dict) else message).get("frame_id") or "")


def pose_in(value: Mapping[str, Any]) -> tuple[tuple[str, str], list[Any]] | None:
    """The two members that make a pose, and its seven numbers."""
    for names in _POSES:
        position, rotation = (value.get(name) for name in names)
        if (
            isinstance(position, dict)
            and isinstance(rotation, dict)
            and (frozenset(position), frozenset(rotation)) == (_XYZ, _XYZW)
        ):
            return names, [*(position[axis] for axis in "xyz"), *(rotation[axis] for axis in "xyzw")]
    return None


Leaf = tuple[str, Any, tuple[str, ...] | None]
"""A path, an array or a text, and the names along the array's last axis."""


def leaves(message: Decoded) -> Iterator[Leaf]:
    """All but the header. A point, a quaternion and a pose are each one vector."""
    own = ("header", "timestamp", "frame_id") if stamp_of(message) is not None else ()
    return _leaves({name: value for name, value in message.items() if name not in own}, "", 0)


def _leaves(value: Any, path: str, depth: int) -> Iterator[Leaf]:
    if depth > limits.NESTING_DEPTH:
        raise DataError(f"a message is nested deeper than the limit of {limits.NESTING_DEPTH} levels.")
    if isinstance(value, dict):
        if value.keys() in (_XYZ, _XYZW) and all(
            np.isscalar(own) and not isinstance(own, str) for own in value.values()
        ):
            names = POSE_NAMES[:3] if len(value) == 3 else POSE_NAMES[3:]
            yield path or ("vector" if len(value) == 3 else "quaternion"), _floats([value[n[-1]] for n in names]), names
            return
        used: tuple[str, ...] = ()
        if pose := pose_in(value):
            used = pose[0]
            yield path if path and len(value) == 2 else f"{path}/pose".lstrip("/"), _floats(pose[1]), POSE_NAMES
        for name in (name for name in value if name not in used):
            yield from _leaves(value[name], f"{path}/{name}".lstrip("/"), depth + 1)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _stacked(value, path, depth)
    elif isinstance(value, list):
        yield path, _from_list(value), None
    elif value is not None:
        yield path, value if isinstance(value, str) else _from_list(value), None


def _floats(numbers: list[Any]) -> Any:
    array = np.array(numbers)
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _from_list(value: Any) -> Any:
    """What makes no array is kept as JSON. So is an integer that is too large for one."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            # JSON does not tell 1 from 1.0, so a number must not change its type from one message to the next.
            is_untyped = not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "i"
            return array.astype(np.float64) if is_untyped and np.abs(array).max(initial=0) < 2**53 else array
    except ValueError:
        pass
    return json.dumps(value, ensure_ascii=False, default=lambda own: own.tolist())


def _stacked(items: list[Any], path: str, depth: int) -> Iterator[Leaf]:
    by_path: dict[tuple[str, Any], list[Any]] = {}
    for item in items:
        for own, value, names in _leaves(item, path, depth + 1):
            by_path.setdefault((own, names), []).append(value)
    for (own, names), values in by_path.items():
        is_even = len({np.shape(value) for value in values}) == 1 and not any(isinstance(v, str) for v in values)
        yield own, np.stack(values) if is_even else _from_list(values), names if is_even else None
