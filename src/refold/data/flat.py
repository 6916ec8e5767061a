"""An array's values as columns of single values, as a table holds them."""

from __future__ import annotations

from itertools import product

from refold.data.field import Field


def element_names(field: Field) -> list[str]:
    """`action.0`, `action.1` and so on, in C order. A single value keeps its key. The shape must be fixed."""
    positions = product(*map(range, field.fixed_shape))
    return [".".join([field.key, *map(str, position)]) for position in positions]
