"""The leaves of a feature tree: which fields they are, and under which Example keys they are stored."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from refold.data.field import EPISODE_PREFIX, Field, Shape
from refold.data.kinds import infer_kind
from refold.errors import DataError, MetadataError, located
from refold.formats.rlds.example import BYTES, FLOATS, INTS
from refold.formats.rlds.tree import Node
from refold.media.codecs import IMAGE_FORMATS, check_pixel_limit
from refold.utils import limits

STEPS = "steps"
_DTYPES = {"bool", "string", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class LeafStorage(NamedTuple):
    """How a leaf's values lie in a record. Leaves with equal storage can swap bytes."""

    form: Literal["plain", "bytes", "zlib", "image", "opaque"]
    dtype: str
    shape: Shape
    """Of one item, inside all sequences."""
    lists: Shape
    """The lengths of the sequences around it, apart from the steps."""
    in_steps: bool
    image_format: str | None = None

    @property
    def has_shape_stream(self) -> bool:
        return self.form in ("bytes", "zlib") and self.shape.count(None) > 1

    @property
    def ragged_levels(self) -> int:
        """How many `ragged_row_lengths_N` there are."""
        return max(0, len(self.lists) + self.in_steps - 1)

    @property
    def streams(self) -> dict[str, int]:
        """The suffix and the kind of each list of values."""
        if self.has_shape_stream:
            return {"/value": BYTES, "/shape": INTS}
        plain_numbers = self.form == "plain" and self.dtype != "string"
        return {"": (FLOATS if self.dtype.startswith("float") else INTS) if plain_numbers else BYTES}

    def values_suffix(self, stream: str) -> str:
        return f"{stream}/ragged_flat_values" if self.ragged_levels else stream

    def lengths_suffixes(self, stream: str) -> list[str]:
        return [f"{stream}/ragged_row_lengths_{level}" for level in range(self.ragged_levels)]

    @property
    def suffixes(self) -> dict[str, int]:
        """Every Example key below the leaf's own, with the kind of its list."""
        values = {self.values_suffix(stream): kind for stream, kind in self.streams.items()}
        return values | {suffix: INTS for stream in self.streams for suffix in self.lengths_suffixes(stream)}


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...]
    """Its names from the root. A name may itself hold a slash."""
    node: Node
    lists: Shape

    @property
    def in_steps(self) -> bool:
        return self.path[0] == STEPS

    @cached_property
    def record_key(self) -> str:
        return "/".join(self.path)

    @cached_property
    def key(self) -> str:
        if not self.in_steps:
            return EPISODE_PREFIX + self.record_key
        inner = "/".join(self.path[1:])
        # A step field called `episode/x` keeps its `steps/`, or it would pass for an episode-level value.
        return self.record_key if inner.startswith((EPISODE_PREFIX, f"{STEPS}/")) or not inner else inner

    @property
    def is_optional(self) -> bool:
        return bool(self.node.get("tensor", {}).get("optional")) and not self.in_steps

    @property
    def labels_file(self) -> str:
        return "-".join(name.replace("/", ".") for name in self.path) + ".labels.txt"

    @cached_property
    def storage(self) -> LeafStorage:
        node, lists, in_steps = self.node, self.lists, self.in_steps
        if "text" in node:
            return LeafStorage("plain", "string", (), lists, in_steps)
        if "classLabel" in node:
            return LeafStorage("plain", "int64", (), lists, in_steps)
        if "boundingBox" in node:
            return LeafStorage("plain", "float32", (4,), lists, in_steps)
        body = node.get("tensor") or node.get("image") or node.get("video") or {}
        sides = [int(side) for side in body.get("shape", {}).get("dimensions", [])]
        shape = tuple(None if side < 0 else side for side in sides)
        if "image" in node or "video" in node:
            declared = str(body.get("encodingFormat", "")).lower()
            image_format = declared if declared in IMAGE_FORMATS else None
            shape = shape or (None, None, 3)
            return LeafStorage(
                "image", body.get("dtype", "uint8"), shape[-3:], lists + shape[:-3], in_steps, image_format
            )
        form = str(body.get("encoding") or "none").lower()
        dtype = {"object": "string", "str": "string", "bool_": "bool"}.get(body.get("dtype", ""), body.get("dtype"))
        if dtype in _DTYPES and dtype != "string" and form in ("bytes", "zlib"):
            return LeafStorage("zlib" if form == "zlib" else "bytes", dtype, shape, lists, in_steps)
        # Inside a sequence, plain items of unknown length cannot be told apart.
        if dtype in _DTYPES and form == "none" and shape.count(None) <= (0 if lists or in_steps else 1):
            return LeafStorage("plain", dtype, shape, lists, in_steps)
        return LeafStorage("opaque", "opaque", (), (), in_steps)

    def field(self, found_format: str | None = None, names: tuple[str, ...] | None = None) -> Field:
        """`found_format` is what the bytes of an image are in, for a node that does not say."""
        form, dtype, item_shape, lists, _, image_format = self.storage
        shape = lists + item_shape
        if "classLabel" in self.node:
            kind = "category"
        elif form == "opaque" or "boundingBox" in self.node or (form == "image" and lists):
            kind = "array"  # TFDS's boxes are fractions in the order y, x, so they are not ours.
        else:
            kind = infer_kind(self.key, dtype, shape, stored_as_image=form == "image")
        encoding = {"image": image_format or found_format or "png", "zlib": "zlib", "bytes": "bytes"}.get(form)
        native = {"node": self.node, "lists": list(self.lists), "encoding": encoding}
        return Field(self.key, kind, dtype, shape, encoding, names=names, native={"rlds": native})  # type: ignore[arg-type]


def leaves_of(tree: Node) -> list[Leaf]:
    """Step fields first, each group sorted, since the order in the file means nothing."""
    children = tree.get("featuresDict", {}).get("features", {})
    if "sequence" not in children.get(STEPS, {}):
        raise MetadataError(f"this TFDS dataset is not RLDS: it has no sequence called {STEPS!r}.")
    flattened = {**children, STEPS: children[STEPS]["sequence"]["feature"]}
    leaves = [leaf for name, child in flattened.items() for leaf in _walk(child, (name,), ())]
    if len({leaf.key for leaf in leaves}) < len(leaves):
        raise MetadataError("two features have the same path, so their values cannot be told apart.")
    for leaf in leaves:
        with located(field=leaf.key):
            _check_limits(leaf.storage)
    return sorted(leaves, key=lambda leaf: (not leaf.in_steps, leaf.key))


def _walk(node: Node, path: tuple[str, ...], lists: Shape) -> Iterator[Leaf]:
    if "featuresDict" in node:
        for name, child in node["featuresDict"]["features"].items():
            yield from _walk(child, (*path, name), lists)
    elif "sequence" in node:
        length = int(node["sequence"]["length"])
        yield from _walk(node["sequence"]["feature"], path, (*lists, None if length < 0 else length))
    else:
        yield Leaf(path, node, lists)


def _check_limits(storage: LeafStorage) -> None:
    sides = [1 if side is None else side for side in storage.shape]
    if storage.form == "image":
        check_pixel_limit((sides[0], sides[1]))
    elif (
        storage.form in ("bytes", "zlib") and math.prod(sides) * np.dtype(storage.dtype).itemsize >= limits.RECORD_BYTES
    ):
        raise DataError(f"one element is past the limit of {limits.RECORD_BYTES >> 30} GiB.")
