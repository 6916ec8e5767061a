"""The fields of a dataset, or of a recipe's output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, ValuesView
from fnmatch import fnmatchcase
from typing import Any

from refold.data.field import Field, Role
from refold.data.roles import guess_roles, with_usual_key
from refold.errors import MissingKeyError, UsageError, listing, suggest


class Schema(Mapping[str, Field]):
    """An ordered, immutable mapping from key to field. `fps` is None where the format records no rate."""

    def __init__(self, fields: Iterable[Field] = (), fps: float | None = None) -> None:
        self._fields = {field.key: field for field in fields}
        self.fps = fps

    def __getitem__(self, key: str) -> Field:
        if key not in self._fields:
            raise MissingKeyError(f"no field {key!r}. {suggest(key, self._fields)}")
        return self._fields[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._fields.get(key, default)  # Mapping's own would look for a suggestion on every miss.

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def values(self) -> ValuesView[Field]:
        return self._fields.values()  # Mapping's own would look each key up again.

    def __eq__(self, other: object) -> bool:
        return self._fields == (other._fields if isinstance(other, Schema) else other)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return hash(frozenset([(key, field.shape) for key, field in self._fields.items()]))

    def __repr__(self) -> str:
        return "Schema(\n" + "".join(f"  {key}: {field.describe()}\n" for key, field in self.items()) + ")"

    def match(self, patterns: Iterable[str]) -> list[Field]:
        """The fields that these names or globs pick, each once. One that picks nothing is an error.

        `!GLOB` picks those that GLOB does not.
        """
        picked: dict[str, Field] = {}
        for pattern in patterns:
            glob, negated = pattern.removeprefix("!"), pattern.startswith("!")
            keys = [pattern] if pattern in self else [key for key in self if fnmatchcase(key, glob) != negated]
            if not keys and any(key.startswith(f"{pattern}/") for key in self):
                raise MissingKeyError(f"{pattern!r} is a group of fields. Did you mean '{pattern}/*'?")
            picked.update((key, self[key]) for key in keys or [pattern])
        return list(picked.values())

    def with_role(self, role: Role) -> list[Field]:
        """The fields that have this role, in order."""
        return [field for field in self.values() if field.role == role]

    def only(self, role: Role, option: str | None = None) -> Field:
        """The one field that has this role. If there is none, or several, the error says how to choose one.

        `option` is a step's own way to choose, such as `state: KEY`, for that message.
        """
        found = [field for field in self.with_role(role) if not field.is_stand_in] or self.with_role(role)
        if one := found[0] if len(found) == 1 else with_usual_key(role, found):
            return one
        remedy = f"Say which with `fields: {{KEY: {{role: {role}}}}}`" + (f", or with `{option}`." if option else ".")
        if found:
            raise UsageError(f"there is more than one {role}: {listing(field.key for field in found)}. {remedy}")
        raise MissingKeyError(f"no field is the {role}, among {listing(self, 40)}. {remedy}")

    def with_guessed_roles(self) -> Schema:
        """Give each role that no field has yet to the fields with its usual keys, as opening a dataset does."""
        return self.with_fields(guess_roles(list(self.values())))

    def with_fields(self, fields: Iterable[Field]) -> Schema:
        """Add fields. One whose key exists takes the old one's place."""
        return Schema([*self.values(), *fields], self.fps)

    def without(self, keys: Iterable[str]) -> Schema:
        gone = set(keys)
        return Schema((field for field in self.values() if field.key not in gone), self.fps)

    def portable(self) -> Schema:
        """Without the notes that storage formats keep for themselves."""
        return self.with_fields(field.replace(native={}) for field in self.values())

    def to_dict(self, *, usual_roles: bool = True) -> dict[str, Any]:
        """JSON for `from_dict`. Without `usual_roles`, it leaves the roles out if `from_dict` would guess them all."""
        fields = {key: field.to_dict() for key, field in self.items()}
        bare = {key: {name: value for name, value in own.items() if name != "role"} for key, own in fields.items()}
        is_implied = not usual_roles and Schema.from_dict({"fields": bare}).to_dict()["fields"] == fields
        return {"fps": self.fps, "fields": bare if is_implied else fields}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Schema:
        schema = cls((Field(key, **stated) for key, stated in data["fields"].items()), data.get("fps"))
        return schema if any("role" in stated for stated in data["fields"].values()) else schema.with_guessed_roles()
