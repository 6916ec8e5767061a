"""What a field is to the check, judged by its name and shape: an action, a state, an instruction, bookkeeping."""

from __future__ import annotations

import math
import re

from refold.data.field import Field, last_name
from refold.data.schema import Schema

_MOST_LANES = 128
_ACTION = re.compile(r"actions?($|[/._])")
_STATE = re.compile(r"state|proprio|qpos|joint|pos|eef|ee_|gripper", re.IGNORECASE)
_INSTRUCTION = re.compile(r"instruction|caption|prompt|(^|[/.])(task|language)(_description)?$", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(.*_)?(index|id|time_?stamps?)|is_(first|last|terminal)|discount|done|instances")


def is_action(key: str) -> bool:
    return _ACTION.match(key) is not None


def is_instruction(field: Field) -> bool:
    return field.dtype == "string" and _INSTRUCTION.search(field.key) is not None


def is_clock(field: Field) -> bool:
    return last_name(field.key).lower() == "timestamp"


def is_bookkeeping(field: Field) -> bool:
    """It numbers or marks the frames, and measures nothing."""
    return _BOOKKEEPING.fullmatch(last_name(field.key).lower()) is not None


def is_measurement(field: Field) -> bool:
    return field.kind == "array" and field.dtype != "bool" and not is_bookkeeping(field)


def is_narrow(field: Field) -> bool:
    """A few numbers of a fixed shape, each of which deserves statistics of its own."""
    is_plain = field.is_numeric and not (field.is_ragged or field.is_picture or "complex" in field.dtype)
    return is_plain and 0 < math.prod(field.fixed_shape) <= _MOST_LANES


def actions_of(schema: Schema) -> list[Field]:
    return [field for field in _signals(schema) if is_action(field.key)]


def states_of(schema: Schema) -> list[Field]:
    """Those that are called `state` come first."""
    states = [field for field in _signals(schema) if _STATE.search(field.key) and not is_action(field.key)]
    return sorted(states, key=lambda field: last_name(field.key).lower() != "state")


def _signals(schema: Schema) -> list[Field]:
    return [field for field in schema.values() if is_narrow(field) and is_measurement(field) and not field.per_episode]
