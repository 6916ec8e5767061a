"""Where datasets keep what the robot was told to do."""

from __future__ import annotations

from refold.data.field import CONVERTED, Field
from refold.data.schema import Schema

_NAMES = ("task", "language_instruction", "natural_language_instruction", "instruction")


def instruction_of(schema: Schema) -> Field | None:
    """The text field with the most usual name, looking among the frames first."""
    texts = [field for field in schema.values() if field.dtype == "string" and not field.shape]
    named = [field for field in texts if field.key.rpartition("/")[2] in _NAMES]

    def rank(field: Field) -> tuple[bool, bool, int, int]:
        # In RLDS, a `task` beside an instruction is rather the name of a family of tasks.
        is_label = field.key == "task" and "rlds" in field.native and CONVERTED not in field.native
        return field.per_episode, is_label, field.key.count("/"), _NAMES.index(field.key.rpartition("/")[2])

    return min(named, key=rank, default=None)
