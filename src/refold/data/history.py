"""One entry of the history in `refold.json`. What the entries add up to is for `refold.recipe.history` to say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = Mapping[str, Any]

LINK_FILE = "refold.link.json"
"""Marks a link, and holds its history as `refold.json` holds a rewrite's."""
LINK_OWNER = "refold-link"
"""Begins the `repo_id` under which a link is trained on, by which a checkpoint shows that it had one."""


@dataclass(frozen=True)
class Rewrite:
    recipe: Json = field(default_factory=dict)
    """As a recipe file holds it, with its fitted state."""
    applied: int = 0
    """How many of its steps the data went through. `fields` counts as one."""
    undid: int | None = None
    """For an inversion: the position of the entry that it undid."""
    merged: Sequence[Sequence[Json]] = ()
    """For a merge of datasets whose histories differ: each one's."""
    source: Json = field(default_factory=dict)
    """The `name`, `format` and `schema` of what was read."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The keys that the output's format spells in its own way."""

    @classmethod
    def from_dict(cls, data: Json) -> Rewrite:
        return cls(**{name: data[name] for name in cls.__dataclass_fields__ if name in data})

    def to_dict(self) -> dict[str, Any]:
        always = ("recipe", "applied")
        return {name: value for name, value in vars(self).items() if name in always or value or value == 0}

    @property
    def is_from_first_release(self) -> bool:
        """That release knew no roles. Since then, every field of a source is recorded with one, or with null."""
        return any("role" not in field for field in self.source.get("schema", {}).get("fields", {}).values())

    @property
    def step_names(self) -> list[str]:
        """Of the steps that were applied."""
        steps = [
            name for section in ("prepare", "transforms") for step in self.recipe.get(section, ()) for name in step
        ]
        return (["fields"] * ("fields" in self.recipe) + steps)[: self.applied]
