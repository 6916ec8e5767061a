"""What the user says about a column, in NeMo's words, and what is proposed where they say nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.data.values import Array, is_boxed
from refold.errors import DataError, UsageError, located, suggest
from refold.tokens.cells import as_floats, as_ints
from refold.tokens.scalers import SCALERS

_NUMBER_ARGS = ("code_len", "base", "fillall", "hasnan")
_ARGS = {"int": _NUMBER_ARGS, "float": (*_NUMBER_ARGS, "transform"), "category": ()}
_WHOLE_ARGS = {"code_len": (1, 64), "base": (2, 1 << 32)}


@dataclass(frozen=True)
class ColumnSpec:
    """In a proposal, `code_len` and `hasnan` may be None, which leaves them to the data."""

    name: str
    code_type: str
    code_len: int | None = None
    base: int = 100
    fillall: bool = True
    hasnan: bool | None = True
    transform: str = "quantile"

    @classmethod
    def parse(cls, given: Any) -> ColumnSpec:
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            raise UsageError(f"{given!r} is no column. Write {{name: age, code_type: int, args: {{code_len: 2}}}}.")
        with located(field=given["name"]):
            for entry in given:
                if entry not in ("name", "code_type", "args"):
                    raise UsageError(f"a column has a name, a code_type and args, but no {entry!r}. Put it in args.")
            code_type, args = str(given.get("code_type")), given.get("args") or {}
            if code_type not in _ARGS:
                raise UsageError(f"no code_type {code_type!r}. {suggest(code_type, _ARGS)}")
            if not isinstance(args, Mapping):
                raise UsageError("'args' must be a mapping, such as {code_len: 2}.")
            if code_type != "category" and "code_len" not in args:
                raise UsageError("'args' lacks code_len. Say how many ids a cell gets.")
            checked = {name: _checked(code_type, name, value) for name, value in args.items()}
        return cls(given["name"], code_type, **checked)

    def replace(self, **changes: Any) -> ColumnSpec:
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        args = {name: getattr(self, name) for name in _ARGS[self.code_type]}
        return {"name": self.name, "code_type": self.code_type, **({"args": args} if args else {})}


def _checked(code_type: str, name: str, value: Any) -> Any:
    if name not in _ARGS[code_type]:
        raise UsageError(f"a column of type {code_type} has no argument {name!r}. {suggest(name, _ARGS[code_type])}")
    value = value.item() if isinstance(value, np.generic) else value
    if name in _WHOLE_ARGS:
        least, most = _WHOLE_ARGS[name]
        if type(value) is not int or not least <= value <= most:
            raise UsageError(f"{name} is {value!r}. Choose a whole number from {least} to {most}.")
    elif name == "transform":
        if str(value) not in SCALERS:
            raise UsageError(f"no transform {value!r}. {suggest(value, SCALERS)}")
    elif not isinstance(value, bool):
        raise UsageError(f"{name} is {value!r}. Choose true or false.")
    return value


def code_type_of(cells: Array) -> str:
    """The type to propose: the first of int, float and category that can hold every cell."""
    if cells.dtype == bool or (is_boxed(cells) and any(isinstance(cell, bool | np.bool_) for cell in cells)):
        return "category"
    if is_boxed(cells) and any(isinstance(cell, str) and cell[:1] == "0" and cell[1:2].isdigit() for cell in cells):
        return "category"  # A postcode's leading zeros are part of it.
    try:
        # Integers become floats in numpy and pandas only because some are missing.
        if as_ints(cells)[1].all() and all(isinstance(cell, float | np.floating) for cell in cells):
            return "float"
        return "int"
    except DataError:
        pass
    try:
        as_floats(cells)
    except DataError:
        return "category" if is_boxed(cells) and any(isinstance(cell, str) for cell in cells) else "float"
    return "float"
