"""What a dataset becomes in another format, and what is noted so that it can become itself again.

Each converted field notes the key, shape and role that it had. `refold.json` keeps those notes, with what the
first format said about the fields and the dataset, through any further rewrites until the dataset goes back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from refold.data.column import Column
from refold.data.conventions import Conventions, MakeColumn
from refold.data.episode import Episode
from refold.data.field import CONVERTED, Field, Role, Shape
from refold.data.roles import INSTRUCTION_NAMES
from refold.data.schema import Schema
from refold.errors import UsageError
from refold.formats.base import Output
from refold.formats.naming import Naming


class Origin(NamedTuple):
    key: str | None
    """None for a field that the conversion added."""
    shape: Shape
    role: Role | None = None
    """One that it had to give up."""


class Conversion:
    """The fields as `target` will hold them, each with the way to its column."""

    def __init__(self, output: Output, target: str, naming: Naming) -> None:
        self.output = output
        self.losses: list[str] = []
        self.notes: list[str] = []
        self.keys: dict[str, str] = {}
        """What each field that is kept will be called."""
        self.is_foreign = output.by_meaning or output.source.reader.format != target
        """The source is in another format."""
        self.is_return = self.is_foreign and not output.by_meaning and target in output.source.native
        """The source was converted from `target`, and now goes back."""
        others = {name: notes for name, notes in output.source.native.items() if name != target}
        self.remembered: Mapping[str, Any] = {} if self.is_return else others
        """What other formats said of the dataset, kept for a later way back."""
        readers = output.source.reader.sources
        self.conventions = Conventions() if output.by_meaning else readers[0].conventions
        self.paths = {key: self.conventions.path(field) for key, field in output.schema.items()}
        """The keys that trainers already go by, with slashes between their groups. None for any other."""
        loose = [field for key, field in output.schema.items() if self.is_foreign and not self.paths[key]]
        self.usual_keys = naming.keys(loose)
        """What those others are called in `target`, if their meaning says so."""
        self._foreign = {reader.format: reader.conventions for reader in readers if reader.format != target}
        self._fields: dict[str, Field] = {}
        self._columns: dict[str, MakeColumn] = {}

    def origin(self, field: Field) -> Origin | None:
        """What the field was before it left the format that it now returns to, unless it has been renamed since."""
        noted = field.native.get(CONVERTED)
        if self.is_return and noted and noted["as"] == field.key and not self._is_edited_addition(field):
            return Origin(noted["key"], tuple(noted["shape"]), noted.get("role"))
        return None

    def _is_edited_addition(self, field: Field) -> bool:
        """A text that a conversion added says something new once a step has changed it, so it must not be dropped."""
        was_added = CONVERTED in field.native and field.native[CONVERTED]["key"] is None
        return was_added and field.dtype == "string" and field.key in self.output.computed

    def _with_former_role(self, field: Field, role: Role | None) -> Field:
        """It gave its role to a field that the conversion added, and gets it back unless such a field stays."""
        if role is None or field.role:
            return field
        origins = map(self.origin, self.output.schema.with_role(role))
        return field.replace(role=role) if all(origin and origin.key is None for origin in origins) else field

    def instruction(self) -> Field | None:
        """The text that says what the task is."""
        texts = self.output.schema.with_role("instruction")
        return next((field for field in texts if field.dtype == "string" and not field.shape), None)

    def is_only_instruction(self, field: Field) -> bool:
        """Whether its key says no more than its role does. Any other that trainers go by stays beside the task."""
        path = self.paths[field.key]
        return path is None or path.rpartition("/")[2] in INSTRUCTION_NAMES

    def instruction_column(self) -> MakeColumn | None:
        """The instruction of every frame, from wherever the source has it."""
        if field := self.instruction():
            return lambda episode: episode.columns[field.key]
        return self.conventions.encoded_instruction(self.output.schema)

    def undeclared(self, episode: Episode) -> Iterator[str]:
        """What is lost of this episode because only its own format knows of it."""
        return (loss for conventions in self._foreign.values() for loss in conventions.undeclared(episode))

    def keep(self, field: Field, as_: Field, column: MakeColumn | None = None) -> None:
        if as_.key in self._fields:
            other = next((key for key, new in self.keys.items() if new == as_.key), as_.key)
            raise UsageError(f"{other!r} and {field.key!r} would both be called {as_.key!r}. Rename one of them.")
        self.keys[field.key] = as_.key
        if origin := self.origin(field):
            as_ = self._with_former_role(as_, origin.role)
        if self._is_edited_addition(field):
            as_ = as_.replace(native={name: notes for name, notes in as_.native.items() if name != CONVERTED})
        given_up = None if as_.role else field.role
        column = column or (lambda episode: episode.columns[field.key])
        self._put(as_, column, Origin(field.key, field.shape, given_up))

    def add(self, field: Field, column: MakeColumn) -> None:
        """A field that the format expects and the source lacks."""
        self._put(field, column, Origin(None, ()))

    def lose(self, field: Field, reason: str) -> None:
        self.losses.append(f"{field.key} ({field.describe()}): {reason}")

    def _put(self, field: Field, column: MakeColumn, origin: Origin) -> None:
        if self.is_foreign:
            noted = {"key": origin.key, "shape": list(origin.shape), "as": field.key}
            noted |= {"role": origin.role} if origin.role else {}
            field = field.replace(native={**field.native, CONVERTED: noted})
        self._fields[field.key] = field
        self._columns[field.key] = column

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def schema(self) -> Schema:
        return Schema(map(self._relinked, self._fields.values()), self.output.schema.fps)

    def _relinked(self, field: Field) -> Field:
        return field.replace(camera=self.keys.get(field.camera or ""), rows=self.keys.get(field.rows or ""))

    def stored(self) -> dict[str, Field]:
        return {old: self._fields[new] for old, new in self.keys.items()}

    def recorded(self) -> Schema:
        """The schema for `refold.json`, with the notes that the way back needs."""
        kept = (*self.remembered, CONVERTED) if self.remembered else ()
        schema = self.schema()
        return schema.with_fields(
            field.replace(native={name: field.native[name] for name in kept if name in field.native})
            for field in schema.values()
        )

    def columns(self, episode: Episode, keys: Iterable[str] | None = None) -> dict[str, Column]:
        return {key: self._columns[key](episode) for key in (self._columns if keys is None else keys)}
