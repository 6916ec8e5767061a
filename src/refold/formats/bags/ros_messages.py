"""ROS messages as dicts, from CDR or from ROS 1's bytes.

rosbags parses the definitions. Its own decoders are source code that it makes of them and runs, and they refuse the
stray bytes in which real messages end, so the bytes are read here.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

from refold.errors import DataError
from refold.formats.bags.container import Channel
from refold.utils import limits

Read = Callable[[memoryview, int], tuple[Any, int]]
"""Gives the value at a position, and the position after it."""

_DTYPES = {"byte": "uint8", "octet": "uint8", "char": "uint8", "wchar": "uint16"}
_NO_MEMBER = "structure_needs_at_least_one_member"
_LARGEST_ALIGNMENT = {0: 8, 1: 8, 6: 4, 7: 4}
"""By the encapsulation's number, which is odd for little-endian. The higher two are XCDR2."""


def full_name(name: str) -> str:
    package, _, own = name.rpartition("/")
    return name if "/" in package else f"{package}/msg/{own}"


def decoder_of(channel: Channel) -> Callable[[Any], dict[str, Any]]:
    types, name = _types_of(channel), full_name(channel.type)
    if channel.encoding == "ros1":
        read = _Compiler(types, "<", 1).message(name)
        return lambda data: dict(read(memoryview(data), 0)[0])

    @functools.cache
    def reader(encapsulation: int) -> Read:
        return _Compiler(types, "><"[encapsulation % 2], _LARGEST_ALIGNMENT[encapsulation]).message(name)

    reader(1)
    return lambda data: dict(reader(data[0] << 8 | data[1])(memoryview(data)[4:], 0)[0])


def _types_of(channel: Channel) -> Mapping[str, Any]:
    """Older ROS 2 bags hold no definitions, so the standard ones lie behind a channel's own."""
    types = dict(get_typestore(Stores.ROS1_NOETIC if channel.encoding == "ros1" else Stores.ROS2_HUMBLE).fielddefs)
    text = channel.definition.decode(errors="replace")
    try:
        if channel.language == "ros2idl":
            for section in filter(str.strip, re.split(r"={80}\nIDL: .*\n", text)):
                types |= get_types_from_idl(section)
        elif text.strip():
            types |= get_types_from_msg(text, channel.type)
    except (TypesysError, RecursionError, ValueError, KeyError) as error:
        raise DataError(
            f"the definition of {channel.type} cannot be read ({str(error)[:100]}). Leave the topic out."
        ) from None
    return types


class _Compiler:
    def __init__(self, types: Mapping[str, Any], order: str, alignment: int) -> None:
        self._types, self._order, self._alignment = types, order, alignment
        self._count = self._number("uint32")
        self._made: dict[str, Read] = {}

    def message(self, name: str, depth: int = 0) -> Read:
        if name not in self._types or depth > limits.NESTING_DEPTH:
            raise DataError(f"the bag does not define {name}, or it holds itself. Leave the topic out.")
        if name not in self._made:
            is_ros1 = self._alignment == 1
            fields = [(own, kind) for own, kind in self._types[name][1] if not (is_ros1 and own == _NO_MEMBER)]
            members = [(own, self._value(kind, depth + 1)) for own, kind in fields]

            def read(data: memoryview, position: int) -> tuple[Any, int]:
                values = {}
                for own, member in members:
                    values[own], position = member(data, position)
                values.pop(_NO_MEMBER, None)
                return values, position

            self._made[name] = read
        return self._made[name]

    def _value(self, kind: Any, depth: int) -> Read:
        node, about = kind
        if node == Nodetype.NAME:
            return self.message(about, depth)
        if node == Nodetype.BASE:
            return self._text if about[0] == "string" else self._number(about[0])
        (inner, element), length = about
        count = (lambda data, position: (length, position)) if node == Nodetype.ARRAY else self._count
        if inner == Nodetype.BASE and element[0] != "string":
            return functools.partial(self._numbers, count, self._dtype(element[0]))
        return functools.partial(self._list, count, self._value((inner, element), depth))

    def _dtype(self, name: str) -> np.dtype[Any]:
        if name in ("wstring", "float128", "fixed"):
            raise DataError(f"refold does not read a {name}. Leave the topic out.")
        is_signed_byte = name == "byte" and self._alignment == 1
        return np.dtype("int8" if is_signed_byte else _DTYPES.get(name, name)).newbyteorder(self._order)  # type: ignore[arg-type]

    def _number(self, name: str) -> Read:
        dtype = self._dtype(name)
        code = {"int64": "q", "uint64": "Q"}.get(dtype.name, dtype.char)
        unpack, size, as_number = struct.Struct(self._order + code).unpack_from, dtype.itemsize, dtype.type
        alignment = min(size, self._alignment)

        def read(data: memoryview, position: int) -> tuple[Any, int]:
            position += -position % alignment
            return as_number(unpack(data, position)[0]), position + size

        return read

    def _numbers(self, count: Read, dtype: np.dtype[Any], data: memoryview, position: int) -> tuple[Any, int]:
        length, position = count(data, position)
        position += -position % min(dtype.itemsize, self._alignment) if length else 0
        return np.frombuffer(data, dtype, length, position), position + int(length) * dtype.itemsize

    def _list(self, count: Read, element: Read, data: memoryview, position: int) -> tuple[Any, int]:
        length, position = count(data, position)
        if length > len(data) - position:
            raise ValueError("a list is longer than its message")
        values = [None] * length
        for number in range(length):
            values[number], position = element(data, position)
        return values, position

    def _text(self, data: memoryview, position: int) -> tuple[Any, int]:
        length, position = self._count(data, position)
        if (stop := position + int(length)) > len(data):
            raise ValueError("a text is longer than its message")
        text = str(data[position:stop], "utf-8", "surrogateescape")
        return text if self._alignment == 1 else text.removesuffix("\0"), stop
