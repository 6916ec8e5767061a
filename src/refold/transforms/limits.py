"""How a step tells `refold check` what it clips, cuts short or leaves unused. Nothing here runs with the recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from refold.data.values import Array
from refold.transforms.ops import Compute

Instead = Mapping[str, Any] | None
"""The options that would fix what `refold check` finds, if any would. None as a value removes that option."""


class ValueRange(NamedTuple):
    """The range of inputs that the step is made for. Both ends broadcast against them, with NaN for no limit."""

    low: Array
    high: Array
    clips: bool
    instead: Instead = None


class TextLimit(NamedTuple):
    """The most tokens that the step keeps of a text."""

    most: int | None
    option: str
    """The one that sets `most`."""
    encode: Callable[[list[str]], list[list[int]]]
    encode_uncut: Callable[[list[str]], list[list[int]]]
    spell: Callable[[int], str]


class IdRanges(NamedTuple):
    """For each position of the flattened output: how many ids it has, and which of the input's values it codes."""

    sizes: Sequence[int]
    sources: Sequence[int]
    instead: Instead = None


class Clamping(NamedTuple):
    """The step clamps something that it works out from its input."""

    noun: str
    per_frame: Callable[[Array], Array]
    """How many, for each frame of these values."""
    instead: Instead = None


Limit = ValueRange | TextLimit | IdRanges | Clamping


@dataclass(frozen=True, kw_only=True)
class ComputeWithLimits(Compute):
    """A `Compute` that can describe what it does to the first field that it reads."""

    limits: Callable[[], Sequence[Limit]]
