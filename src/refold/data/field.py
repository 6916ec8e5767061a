"""What one element of a column is: what it means, how it is stored, and how it is batched."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from refold.data.parts import Parts, VectorPart, as_parts, parts_to_dict
from refold.errors import DataError, UsageError, suggest

Kind = Literal["image", "depth", "mask", "intrinsics", "boxes", "points", "text", "tokens", "category", "array"]
Role = Literal["action", "state", "instruction", "reward", "success", "time"]
Shape = tuple[int | None, ...]
Size = tuple[int, int]

PICTURE_KINDS: tuple[Kind, ...] = ("image", "depth", "mask")
ROLES: tuple[Role, ...] = get_args(Role)
EPISODE_PREFIX = "episode/"
GOAL_PREFIX = "goal/"
# Marks a value that a step keeps for itself or for its inverse. It never appears in a schema.
SCRATCH_PREFIX = "\0"
# Among a field's native notes: what it was before it was converted to another format.
CONVERTED = "converted"
# Among them too: `{key: "frames" or "seconds"}`, by which a reader says that a field only counts from the episode's
# start. Cutting frames then counts again. A copy under another key keeps its values.
POSITION = "position"


@dataclass(frozen=True)
class Meaning:
    """What a field's values are, whichever format holds them. A rewrite records all of it in `refold.json`."""

    kind: Kind
    """What the values are. It chooses the kernel."""
    role: Role | None = dataclasses.field(compare=False)
    """What they are for. Fields compare equal without it, so one that a program spells out equals an opened one."""
    unit: str | None
    names: tuple[str, ...] | None
    """The names of a vector's dimensions, a category's classes, or key points."""
    camera: str | None
    """The key of the picture whose pixel grid this field lives on."""
    rows: str | None
    """The key of the field whose rows this one shares, as labels share those of boxes."""
    origin: Literal["center", "corner"]
    """For intrinsics: which point of the first pixel is (0, 0)."""
    channels_first: bool
    """Height and width are the last two axes, as in (3, H, W) or a stack of instance masks."""
    channels_flipped: bool
    is_stand_in: bool
    """A mixture made it up, since only other sources have it."""
    has_fill: bool
    """Some of its pixels may be padding."""
    parts: Parts
    """The named runs of a vector's dimensions, in order. Each has a `name`, a `span`, and perhaps a `form`."""


@dataclass(frozen=True)
class Storage:
    """How a format holds a field."""

    encoding: str | None
    """An image format, a video codec, `zlib`, `bytes`, or None for plain numbers."""
    quality: int | None
    """Set when the user asked for one, which also forces a fresh encoding. For video it is the rate factor."""
    keyframe_interval: int | None
    """For video. Like `quality`, it forces a fresh encoding."""
    encoding_chosen: bool = dataclasses.field(compare=False)
    """A step asked for this encoding, so a format does not put its own default in its place."""
    native: Mapping[str, Any] = dataclasses.field(compare=False)
    """What a format needs to write this field as it found it, as JSON under the format's name."""


@dataclass(frozen=True)
class Batching:
    """How a field's elements are laid out in a sample and in a batch."""

    window: tuple[int, ...]
    """The time axes that windows have put before the element's own."""
    ahead: tuple[int, ...]
    """For each time axis, how many of its steps follow the present frame, or -1 if it ends before that frame.
    An axis that is not listed ends on the present frame."""
    fill: int
    """What pads this field to the longest in a batch."""
    fill_side: Literal["left", "right"]


Aspect = TypeVar("Aspect", Meaning, Storage, Batching)


@dataclass(frozen=True, init=False, repr=False)
class Field(Meaning, Storage, Batching):
    """One element of a column: a frame's image, a frame's action, an episode's success flag.

    It has a key, a dtype and a shape, and the attributes of its `meaning`, its `storage` and its `batching`.
    Any further leading axes of a value are time or batch.

    >>> Field("qpos", shape=(2,), role="state", names=("shoulder", "elbow")).describe()
    'array float32 (2)'
    """

    key: str
    dtype: str
    """A numpy name, `string`, or `opaque` for data that can only be copied."""
    shape: Shape
    """None marks a dimension that varies."""

    def __init__(
        self,
        key: str,
        kind: Kind = "array",
        dtype: str = "float32",
        shape: Sequence[int | None] = (),
        encoding: str | None = None,
        quality: int | None = None,
        camera: str | None = None,
        rows: str | None = None,
        origin: Literal["center", "corner"] = "center",
        unit: str | None = None,
        names: Sequence[str] | None = None,
        channels_first: bool = False,
        channels_flipped: bool = False,
        is_stand_in: bool = False,
        has_fill: bool = False,
        window: Sequence[int] = (),
        ahead: Sequence[int] = (),
        fill: int = 0,
        fill_side: Literal["left", "right"] = "right",
        keyframe_interval: int | None = None,
        encoding_chosen: bool = False,
        native: Mapping[str, Any] | None = None,
        *,
        role: Role | None = None,
        parts: Iterable[VectorPart] | Mapping[str, Mapping[str, Any]] = (),
    ) -> None:
        if role not in (None, *ROLES):
            raise UsageError(f"there is no role {role!r}. {suggest(str(role), ROLES)}", field=key)
        dtype = dtype if dtype in ("string", "opaque") else np.dtype(dtype).name
        shape, window, ahead, native = tuple(shape), tuple(window), tuple(ahead), native or {}
        names = None if names is None else tuple(names)
        parts = as_parts(parts) if parts else ()
        given = locals()
        vars(self).update((name, given[name]) for name in self.__dataclass_fields__)

    def __repr__(self) -> str:
        stated = {name: getattr(self, name) for name in self.to_dict() if name != "native"}
        listed = ", ".join(f"{name}={value!r}" for name, value in stated.items() if value is not None)
        return f"Field({self.key!r}, {listed})"

    @property
    def meaning(self) -> Meaning:
        return self._aspect(Meaning)

    @property
    def storage(self) -> Storage:
        return self._aspect(Storage)

    @property
    def batching(self) -> Batching:
        return self._aspect(Batching)

    def _aspect(self, cls: type[Aspect]) -> Aspect:
        return cls(*(getattr(self, name) for name in cls.__dataclass_fields__))

    def replace(self, *aspects: Meaning | Storage | Batching, **changes: Any) -> Field:
        """A copy with other attributes, or with another field's whole `meaning`, `storage` or `batching`.

        A vector of another width loses its parts, unless they are given too.
        """
        taken = {name: value for aspect in aspects for name, value in vars(aspect).items()}
        if self.parts and self.shape[-1:] not in ((None,), tuple(changes.get("shape", self.shape))[-1:]):
            taken.setdefault("parts", ())
        return dataclasses.replace(self, **{**taken, **changes})

    def derive(self, **stated: Any) -> Field:
        """The same thing in another form, such as an action as token ids.

        It has this field's key, role and time axes, and otherwise only what is `stated`.
        """
        return Field(self.key, role=self.role).replace(self.batching, **stated)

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

    @property
    def dimension_names(self) -> tuple[str, ...] | None:
        """The names along the last axis of a vector, if it has one for each. A single number is a vector of one."""
        is_vector = self.is_numeric and self.kind in ("array", "tokens")
        return self.names if is_vector and self.names and (self.shape[-1:] or (1,)) == (len(self.names),) else None

    @property
    def present(self) -> tuple[int, ...]:
        """Where on each time axis the present frame lies, or else the nearest before it."""
        ahead = (*self.ahead, *(0,) * len(self.window))
        return tuple(steps - 1 - max(0, later) for steps, later in zip(self.window, ahead, strict=False))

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
        names, found = self.names or (), []
        for number in numbers:
            if number is None or not 0 <= int(number) < len(names):
                raise DataError(f"{number} is not one of its {len(names)} classes.", field=self.key)
            found.append(names[int(number)])
        return found

    def describe(self) -> str:
        """Such as `image uint8 (480, 640, 3)`."""
        return f"{self.kind} {self.dtype} {describe_shape(self.window + self.shape)}"

    def to_dict(self) -> dict[str, Any]:
        """JSON that `Field(key, **it)` turns back into this field."""
        always = ("kind", "dtype", "shape", "role")
        stated = {name: getattr(self, name) for name in (*always, *self.__dataclass_fields__) if name != "key"}
        return {
            name: parts_to_dict(value) if name == "parts" else list(value) if isinstance(value, tuple) else value
            for name, value in stated.items()
            if name in always or value != getattr(_PLAIN, name)
        }


_PLAIN = Field("")


def describe_shape(shape: Shape) -> str:
    return f"({', '.join('?' if side is None else str(side) for side in shape)})"


def order_of(names: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """The position in `names` of each of `wanted`, if they are the same distinct names in another order."""
    if not names or not wanted or names == wanted or len(set(names)) < len(names) or sorted(names) != sorted(wanted):
        return None
    return [names.index(name) for name in wanted]


def shape_fits(found: Shape, declared: Shape) -> bool:
    return len(found) == len(declared) and all(d is None or d == f for f, d in zip(found, declared, strict=True))


def dimension_name(field: Field | None, dim: int) -> str:
    """Such as `6` or `6 (gripper)`."""
    names = field.dimension_names if field else None
    return f"{dim} ({names[dim % len(names)]})" if names else str(dim)


def in_dimension(field: Field | None, bad: Any) -> str:
    """For a message: where along a vector the first of the `bad` values is, after a space."""
    if field is None or not field.shape or field.is_picture or not np.ndim(bad):
        return ""
    return f" in dimension {dimension_name(field, int(np.argwhere(bad)[0, -1]))}"


def last_name(key: str) -> str:
    """`image` for both `observation/image` and `observation.image`."""
    return re.split(r"[/.]", key)[-1]


def mask_key(key: str) -> str:
    """The key that says which of `key`'s frames, tokens or rows are real."""
    return f"{key}_mask"


def pixel_mask_key(key: str) -> str:
    return f"{key}_pixel_mask"


def element_names(field: Field) -> list[str]:
    """`action.0`, `action.1` and so on, in C order. A single value keeps its key. The shape must be fixed."""
    positions = product(*map(range, field.fixed_shape))
    return [".".join([field.key, *map(str, position)]) for position in positions]
