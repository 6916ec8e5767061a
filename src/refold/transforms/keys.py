"""Steps that choose and name fields. None of them reads any data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import model_validator

from refold.data.errors import UsageError
from refold.data.field import mask_key, pixel_mask_key
from refold.data.schema import Schema
from refold.transforms.base import Transform, require_unused, transform
from refold.transforms.ops import Move, Part, Undo
from refold.transforms.options import Keys, option


def _companions(schema: Schema, key: str, new_key: str) -> dict[str, str]:
    """The masks that say which parts of `key` are real, and their names beside `new_key`."""
    return {
        name(key): name(new_key)
        for name in (mask_key, pixel_mask_key)
        if name(key) in schema and schema[name(key)].kind == "array" and schema[name(key)].dtype == "bool"
    }


def _with_companions(schema: Schema, patterns: Iterable[str]) -> list[str]:
    keys = [field.key for field in schema.match(patterns)]
    return keys + [mask for key in keys for mask in _companions(schema, key, key)]


@transform("select")
class Select(Transform):
    """Keep these fields and their masks, and drop the rest.

    Example:
        select: {keys: [observation/image, action]}
    """

    keys: Keys = option(about="Names or globs.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        kept = _with_companions(schema, self.keys)
        yield Move([(key, schema[key]) for key in kept], drop=[key for key in schema if key not in kept])


@transform("drop")
class Drop(Transform):
    """Remove these fields and their masks.

    Example:
        drop: {keys: [observation/depth, "episode/*"]}
    """

    keys: Keys = option(about="Names or globs.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        dropped = _with_companions(schema, self.keys)
        if set(dropped) == set(schema):
            raise UsageError("this would drop every field. Narrow `keys`.")
        yield Move(drop=dropped)


class _Mapping(Transform):
    keys: Mapping[str, str] = option(
        about="Old name to new name. `a/*: b/*` takes a whole group. The word `keys` may be left out.",
        min_length=1,
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_mapping(cls, given: Any) -> Any:
        return {"keys": given} if isinstance(given, Mapping) and not isinstance(given.get("keys"), Mapping) else given

    def new_keys(self, schema: Schema) -> dict[str, str]:
        names: dict[str, str] = {}
        for old, new in self.keys.items():
            if old not in schema and old.endswith("*") and new.endswith("*"):
                names.update((f.key, new[:-1] + f.key[len(old) - 1 :]) for f in schema.match([old]))
            else:
                names[schema[old].key] = new
        for old, new in list(names.items()):
            if not all(new.split("/")):
                raise UsageError(f"{new!r} is no name for {old!r}: each part between slashes needs a letter.")
            names = {**_companions(schema, old, new), **names}
        if len(set(names.values())) < len(names):
            raise UsageError("two fields would get the same name. Give each its own.")
        return names


@transform("rename")
class Rename(_Mapping):
    """Give fields other names. Their masks, and whatever is attached to a renamed camera, keep up.

    The inverse is exact.

    Example:
        rename: {observation/image: observation/front}
    """

    def bind(self, schema: Schema) -> Iterable[Part]:
        names = self.new_keys(schema)
        for new in names.values():
            require_unused(schema.without(names), new)
        moves = []
        for old in schema.values():
            links = {name: getattr(old, name) for name in ("key", "camera", "rows")}
            if any(link in names for link in links.values()):
                moves.append((old, old.replace(**{name: names.get(link, link) for name, link in links.items()})))
        yield Move([(old.key, new) for old, new in moves], drop=list(names))
        yield Undo(Move([(new.key, old) for old, new in moves], drop=list(names.values())))
