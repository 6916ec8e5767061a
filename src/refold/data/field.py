"""What one element of a column is."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from refold.data.errors import DataError

Kind = Literal["image", "depth", "mask", "intrinsics", "boxes", "points", "text", "tokens", "category", "array"]
Shape = tuple[int | None, ...]
Size = tuple[int, int]

PICTURE_KINDS: tuple[Kind, ...] = ("image", "depth", "mask")
EPISODE_PREFIX = "episode/"
GOAL_PREFIX = "goal/"
# Marks a value that a step keeps for itself or for its inverse. It never appears in a schema.
SCRATCH_PREFIX = "\0"
# Among a field's native notes: what it was before it was converted to another format.
CONVERTED = "converted"


@dataclass(frozen=True)
class Field:
    """One element of a column: a frame's image, a frame's action, an episode's success flag.

    Any further leading axes of a value are time or batch.
    """

    key: str
    kind: Kind = "array"
    dtype: str = "float32"
    """A numpy name, `string`, or `opaque` for data that can only be copied."""
    shape: Shape = ()
    """None marks a dimension that varies."""
    encoding: str | None = None
    """How it is stored: an image format, a video codec, `zlib`, `bytes`, or None for plain numbers."""
    quality: int | None = None
    """Set when the user asked for one, which also forces a fresh encoding. For video it is the rate factor."""
    camera: str | None = None
    """The key of the picture whose pixel grid this field lives on."""
    rows: str | None = None
    """The key of the field whose rows this one shares, as labels share those of boxes."""
    origin: Literal["center", "corner"] = "center"
    """For intrinsics: which point of the first pixel is (0, 0)."""
    unit: str | None = None
    names: tuple[str, ...] | None = None
    """The names of a category's classes, or of a vector's dimensions."""
    channels_first: bool = False
    """Height and width are the last two axes, as in (3, H, W) or a stack of instance masks."""
    channels_flipped: bool = False
    is_stand_in: bool = False
    """A mixture made it up, since only other sources have it."""
    has_fill: bool = False
    """Some of its pixels may be padding."""
    window: tuple[int, ...] = ()
    """The time axes that windows have put before the element's own."""
    ahead: tuple[int, ...] = ()
    """For each time axis, how many of its steps follow the present frame, or -1 if it ends before that frame.
    An axis that is not listed ends on the present frame."""
    fill: int = 0
    """What pads this field to the longest in a batch."""
    fill_side: Literal["left", "right"] = "right"
    keyframe_interval: int | None = None
    """For video. Like `quality`, it forces a fresh encoding."""
    encoding_chosen: bool = dataclasses.field(default=False, compare=False, repr=False)
    """A step asked for this encoding, so a format does not put its own default in its place."""
    native: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """What a storage format needs to write this field as it found it, as JSON under the format's name."""

    def __post_init__(self) -> None:
        if self.dtype not in ("string", "opaque"):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        for name in ("shape", "window", "ahead", "names"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))

    def replace(self, **changes: Any) -> Field:
        return dataclasses.replace(self, **changes)

    @property
    def per_episode(self) -> bool:
        return self.key.startswith(EPISODE_PREFIX)

    @property
    def is_numeric(self) -> bool:
        return self.dtype not in ("string", "opaque")

    @property
    def is_picture(self) -> bool:
        return self.kind in PICTURE_KINDS

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape as plain integers, with 0 for a side that varies."""
        return tuple(side or 0 for side in self.shape)

    @property
    def size(self) -> Size | None:
        """A picture's height and width, unless they vary."""
        height, width = self.shape[-2:] if self.channels_first else self.shape[:2]
        return None if height is None or width is None else (height, width)

    @property
    def channels(self) -> int | None:
        return 1 if len(self.shape) == 2 else self.shape[0 if self.channels_first else -1]

    def with_size(self, size: Size | None) -> Field:
        sides: Shape = size or (None, None)
        return self.replace(shape=self.shape[:-2] + sides if self.channels_first else sides + self.shape[2:])

    @cached_property
    def nominal_bytes(self) -> int:
        """About how much one decoded element takes, for choosing how many to hold at once."""
        item_bytes = np.dtype(self.dtype).itemsize if self.is_numeric else 64
        unknown_side = 1024 if self.is_picture else 32
        return item_bytes * math.prod(unknown_side if side is None else side for side in self.window + self.shape)

    def class_names(self, numbers: Iterable[Any]) -> list[str]:
        names: dict[int | None, str] = dict(enumerate(self.names or ()))
        try:
            return [names[None if number is None else int(number)] for number in numbers]
        except KeyError as error:
            raise DataError(f"{error} is not one of its {len(names)} classes.", field=self.key) from None

    def describe(self) -> str:
        """Such as `image uint8 (480, 640, 3)`."""
        return f"{self.kind} {self.dtype} {describe_shape(self.window + self.shape)}"

    def to_dict(self) -> dict[str, Any]:
        """JSON that `Field(key, **it)` turns back into this field."""
        always = ("kind", "dtype", "shape")
        stated = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[1:]}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in stated.items()
            if name in always or value != getattr(_PLAIN, name)
        }


_PLAIN = Field("")


def describe_shape(shape: Shape) -> str:
    return f"({', '.join('?' if side is None else str(side) for side in shape)})"


def shape_fits(found: Shape, declared: Shape) -> bool:
    return len(found) == len(declared) and all(d is None or d == f for f, d in zip(found, declared, strict=True))


def last_name(key: str) -> str:
    """`image` for both `observation/image` and `observation.image`."""
    return re.split(r"[/.]", key)[-1]


def mask_key(key: str) -> str:
    """The key that says which of `key`'s frames, tokens or rows are real."""
    return f"{key}_mask"


def pixel_mask_key(key: str) -> str:
    return f"{key}_pixel_mask"
