"""Pair the dimensions of an action with those of a state, by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np

from refold.data.field import Field
from refold.data.values import Array
from refold.errors import UsageError, listing
from refold.transforms.ops import Note
from refold.transforms.vector.poses import how_to_declare

# Words that say which vector a dimension is in, and not which joint it is.
_DECORATION = re.compile(r"actions?|state|obs(ervation)?|target|goal|cmd|command|main|leader|follower|pos(ition)?")
_NUMBERED = re.compile(r"(?:.*\.|(?:motor|actions?|state|dim)[_ ]?)?(\d+)")
_QUATERNION = re.compile(r"(?<![a-z])(q[_.]?[wxyz]|quat(ernion)?|(ori(entation)?|rot(ation)?)[_./]?w)(?![a-z])", re.I)


def _bare(name: str) -> str:
    return " ".join(word for word in re.findall(r"[^\W\d_]+|\d+", name.lower()) if not _DECORATION.fullmatch(word))


def pair_by_name(field: Field, own: Array, state: Field) -> tuple[int, ...] | None:
    """The state's dimension for each of `own`, if the names tell. One such as `motor_3`, in place 3, tells nothing."""
    ours, theirs = field.dimension_names, state.dimension_names
    if not ours or not theirs:
        return None
    named = [dim for dim in own if not (number := _NUMBERED.fullmatch(ours[dim])) or int(number[1]) != dim]
    for spelling in (str, _bare) if named else ():
        places: dict[str, list[int]] = {}
        for dim, name in enumerate(theirs):
            places.setdefault(spelling(name), []).append(dim)
        found = {dim: places.get(spelling(ours[dim]), []) for dim in own}
        if all(len(found[dim]) == 1 for dim in named):
            paired = tuple(found[dim][0] if len(found[dim]) == 1 else int(dim) for dim in own)
            if len(set(paired)) == len(paired) and max(paired) < len(theirs):
                return paired
    return None


def pair_beside_poses(field: Field, width: int, own: Array, state: Field, state_width: int) -> tuple[int, ...]:
    """The state's dimension for each of `own`: by its part's name, by its own, or by its place among those left."""
    found: dict[int, int] = {}
    theirs = {part.name: part for part in state.parts if not part.form}
    for part in field.parts:
        if (other := theirs.get(part.name)) and not part.form and len(part.dims) == len(other.dims):
            found |= zip(part.dims, other.dims, strict=True)
    rest = [dim for dim in own.tolist() if dim not in found]
    if rest and (by_name := pair_by_name(field, np.array(rest), state)):
        found |= zip(rest, by_name, strict=True)
    elif rest:
        left, others = _left(field, width, found), _left(state, state_width, found.values())
        if len(left) != len(others):
            raise UsageError(
                f"nothing says which dimensions of {state.key!r} go with {listing(rest)} of {field.key!r}. "
                "List them under `skip`, declare parts of the same name and width in both, or give `state_dims`."
            )
        found |= zip(left, others, strict=True)
    return tuple(found[dim] for dim in own.tolist())


def _left(field: Field, width: int, paired: Iterable[int]) -> list[int]:
    return sorted(set(range(width)).difference(paired, *(part.dims for part in field.parts if part.form)))


def pairing_notes(field: Field, own: Array, state: Field, theirs: Array, *, is_stated: bool) -> Iterator[Note]:
    names, state_names = field.dimension_names, state.dimension_names
    undeclared = [dim for dim in own if not any(dim in part.rotation_dims for part in field.parts)]
    if rotation := [names[dim] for dim in undeclared if names and _QUATERNION.search(names[dim])]:
        yield Note(
            f"{listing(rotation)} of {field.key!r} look like a quaternion, and the difference of two quaternions "
            f"is no rotation. List them under `skip`, or declare the pose and set `frame`. {how_to_declare(field)}"
        )
    if is_stated or not names or not state_names:
        return
    pairs = [(names[dim], state_names[other]) for dim, other in zip(own, theirs, strict=True)]
    remedy = f"`state_dims: {theirs.tolist()}`"
    if (own != theirs).any():
        yield Note(
            f"{field.key!r} and {state.key!r} have their dimensions in different places, so they are paired by name. "
            f"On a robot, only a fitted recipe knows the names. Add {remedy} to settle it everywhere, "
            f"or `state_dims: {own.tolist()}` for a policy that was trained on them by position."
        )
    elif odd := [f"{a} - {b}" for a, b in pairs if _bare(a) != _bare(b) and not any(map(_NUMBERED.fullmatch, (a, b)))]:
        yield Note(
            f"{field.key!r} and {state.key!r} name their dimensions differently, so it takes {listing(odd)}. "
            f"If that is meant, add {remedy}."
        )
