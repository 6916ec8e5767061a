"""Steps that choose and name fields. None of them reads any data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import model_validator

from refold.data.field import Field, mask_key, pixel_mask_key
from refold.data.schema import Schema
from refold.errors import UsageError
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


def _renamed(field: Field, names: Mapping[str, str]) -> Field:
    links = {name: getattr(field, name) for name in ("key", "camera", "rows")}
    return field.replace(**{name: names.get(link, link) for name, link in links.items()})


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
    """A step whose one option, the mapping `keys`, may stand in place of its options."""

    @model_validator(mode="before")
    @classmethod
    def _bare_mapping(cls, given: Any) -> Any:
        return {"keys": given} if isinstance(given, Mapping) and not isinstance(given.get("keys"), Mapping) else given


def _new_keys(schema: Schema, keys: Mapping[str, str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for old, new in keys.items():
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

    keys: Mapping[str, str] = option(
        about="Old name to new name. `a/*: b/*` takes a whole group. The word `keys` may be left out.",
        min_length=1,
    )

    def bind(self, schema: Schema) -> Iterable[Part]:
        names = _new_keys(schema, self.keys)
        for new in names.values():
            require_unused(schema.without(names), new)
        moves = [(old, _renamed(old, names)) for old in schema.values() if {old.key, old.camera, old.rows} & {*names}]
        yield Move([(old.key, new) for old, new in moves], drop=list(names))
        yield Undo(Move([(new.key, old) for old, new in moves], drop=list(names.values())))


@transform("copy")
class Copy(_Mapping):
    """Give a field further names, so that later steps can treat each in its own way. Its masks are copied too.

    The copy of a picture is a camera of its own, with whatever is copied along with it. `invert` returns a copy
    under its own name.

    Example:
        copy: {language_instruction: tokens}
    """

    keys: Mapping[str, Keys] = option(
        about="A name to one new name or several. `a/*: b/*` takes a whole group. The word `keys` may be left out.",
        min_length=1,
    )

    def bind(self, schema: Schema) -> Iterable[Part]:
        for turn in range(max(map(len, self.keys.values()))):
            names = _new_keys(schema, {old: new[turn] for old, new in self.keys.items() if turn < len(new)})
            for new in names.values():
                require_unused(schema, new)
            copies = Move([(old, _renamed(schema[old], names)) for old in names])
            schema = copies.reshape(schema)
            yield copies
