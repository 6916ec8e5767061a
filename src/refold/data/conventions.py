"""What a source format tells the writers of other formats, beyond kinds and roles."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from refold.data.column import Column
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema

MakeColumn = Callable[[Episode], Column]


class Conventions:
    """Most formats have none, and their fields are named by what they mean."""

    done_key: str | None = None
    """The flag that marks the end of a task. Without such a field, the task ends with its episode."""
    needs_flags = True
    """Whether a writer that marks the first and last frames should add those marks."""

    def path(self, field: Field) -> str | None:
        """The key with slashes between its groups, such as `observation/state`, if trainers already go by it."""
        return None

    def is_numbered_text(self, field: Field) -> bool:
        """Whether it is a category only because the format stores texts by number."""
        return False

    def encoded_instruction(self, schema: Schema) -> MakeColumn | None:
        """The instruction as text, where the format holds it as something else."""
        return None

    def undeclared(self, episode: Episode) -> Iterable[str]:
        """What the episode holds beyond the schema, which no other format will keep."""
        return ()
