"""Guess what fields are for from their keys. This is the only place that does: all other code asks the schema."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from refold.data.field import GOAL_PREFIX, Field, Role, last_name

INSTRUCTION_NAMES = ("task", "language_instruction", "natural_language_instruction", "instruction")
USUAL_KEYS: Mapping[Role, Sequence[str]] = {
    "action": ("action",),
    "state": ("observation.state", "observation/state"),
    "instruction": ("task", "language_instruction"),
}
"""The keys that stand for a role wherever a recipe uses them, the surest first."""

_IN_ANY_GROUP = r"(.*[/.])?"
_KEYS: Mapping[Role, Sequence[str]] = {
    "action": (
        "action",
        "actions",
        r"actions?[/.].+",
        _IN_ANY_GROUP + "actions?",
        r"actions?_.+",
        r"master/joint_position.*",
    ),
    "state": (
        r"observation\.state",
        "observation/state",
        r"observation[/.]state[/.].+",
        *(_IN_ANY_GROUP + name for name in ("state", "proprio", "robot_state", "robot_obs", "agent_pos", "qpos")),
        r".*((joint|eef|ee|tcp|cartesian|gripper)_(q?pos|positions?|pose|quat|states?)|(?<![^/.])joints)",
        _IN_ANY_GROUP + "(end_effector_(pos|pose|state)|base_pose_tool_reached)",
    ),
    "instruction": (
        *INSTRUCTION_NAMES,
        *(rf".*/{name}" for name in INSTRUCTION_NAMES),
        _IN_ANY_GROUP + "(prompt|caption|language|(task|language)_description|.*instruction)",
    ),
    "reward": (r"(next[/.])?rewards?",),
    "success": (r"(next[/.]|episode/(.*/)?)?(is_)?success",),
    "time": (r"time_?stamps?", _IN_ANY_GROUP + "timestamp"),
}
"""For each role, patterns from the surest to the weakest. The first that matches any field decides."""
_BOOKKEEPING = r"(.*_)?(index|id|time_?stamps?)|is_(first|last|terminal)|discount|done|instances"


def guess_roles(fields: Sequence[Field]) -> Iterator[Field]:
    """The fields that get a role which none of them has yet."""
    taken, given = {field.role for field in fields}, set[str]()
    for role in (role for role in _KEYS if role not in taken):
        free = [field for field in fields if field.role is None and field.key not in given and can_have(role, field)]
        free = [field for field in free if role != "instruction" or not field.is_numeric]
        # An episode's own text is the instruction only if its frames have none.
        groups = [[field for field in free if not field.per_episode], free] if role == "instruction" else [free]
        matches = ([f for f in own if re.fullmatch(key, f.key, re.IGNORECASE)] for own in groups for key in _KEYS[role])
        for field in next(filter(None, matches), ()):
            given.add(field.key)
            yield field.replace(role=role)


def role_meant_by(keys: Collection[str]) -> Role | None:
    """The role that has a usual key among these."""
    return next((role for role, usual in USUAL_KEYS.items() if any(key in keys for key in usual)), None)


def with_usual_key(role: Role, fields: Iterable[Field]) -> Field | None:
    """Of these fields, the one with the surest of the role's usual keys."""
    by_key = {field.key: field for field in fields if can_have(role, field)}
    return next((by_key[key] for key in USUAL_KEYS.get(role, ()) if key in by_key), None)


def can_have(role: Role, field: Field) -> bool:
    if role == "instruction":
        return field.kind == "tokens" or (field.dtype == "string" and not field.shape)
    is_added = field.key.startswith(GOAL_PREFIX) or (field.dtype == "bool" and field.key.endswith(("_mask", "_is_pad")))
    holds_numbers = field.is_numeric and field.kind in ("array", "category", "tokens")
    return holds_numbers and not is_added and (role == "success" or not field.per_episode)


def is_bookkeeping(field: Field) -> bool:
    """Whether it only numbers or marks the frames, and measures nothing."""
    return field.role == "time" if field.role else bool(re.fullmatch(_BOOKKEEPING, last_name(field.key).lower()))
