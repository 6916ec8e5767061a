"""Thrift's compact protocol, as far as Parquet's page headers and footers use it.

pyarrow reads pages only through a footer, and has no way to make one for pages that exist.
"""

from __future__ import annotations

from typing import Any, BinaryIO

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = *range(1, 10), 12
Struct = dict[int, tuple[int, Any]]
"""The type and value of each field, by its number. A list's value is the type of its items, and the items."""

_LONGEST = 1 << 24


def read_struct(file: BinaryIO) -> Struct:
    """Raises `ValueError` for bytes that are none."""
    fields: Struct = {}
    number = 0
    while head := _bytes(file, 1)[0]:
        number, kind = number + (head >> 4) if head >> 4 else _read(file, I16), head & 15
        fields[number] = kind, None if kind in (TRUE, FALSE) else _read(file, kind)
    return fields


def _bytes(file: BinaryIO, count: int) -> bytes:
    if count > _LONGEST or len(data := file.read(count)) < count:
        raise ValueError("it is cut short")
    return data


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _bytes(file, 1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number has no end")


def _read(file: BinaryIO, kind: int) -> Any:
    if kind in (I16, I32, I64):
        zigzag = _read_varint(file)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind in (TRUE, FALSE, BYTE, DOUBLE, BINARY):
        return _bytes(file, _read_varint(file) if kind == BINARY else 8 if kind == DOUBLE else 1)
    if kind == LIST:
        count, inner = divmod(_bytes(file, 1)[0], 16)
        return inner, [_read(file, inner) for _ in range(_read_varint(file) if count == 15 else count)]
    if kind == STRUCT:
        return read_struct(file)
    raise ValueError(f"unknown type {kind}")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def encode(kind: int, value: Any) -> bytes:
    if kind in (I16, I32, I64):
        return _varint((value << 1) ^ (value >> 63))
    if kind == LIST:
        inner, items = value
        return b"".join([bytes([0xF0 | inner]), _varint(len(items)), *(encode(inner, item) for item in items)])
    if kind == STRUCT:
        fields = (bytes([own]) + encode(I16, number) + encode(own, item) for number, (own, item) in value.items())
        return b"".join(fields) + b"\0"
    return bytes(_varint(len(value)) + value if kind == BINARY else value or b"")
