"""Find a model's inputs among a dataset's fields, whatever its format calls them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
from pydantic import model_validator

from refold.data.field import Field, mask_key
from refold.data.roles import guess_roles, role_meant_by
from refold.data.schema import Schema
from refold.errors import MissingKeyError, UsageError, listing
from refold.transforms.base import Transform, transform
from refold.transforms.keys.renaming import Rename, Select
from refold.transforms.ops import Compute, Note, Op, Part
from refold.transforms.options import Keys, option

_BLANK_SHAPE = (256, 256, 3)
_COPY = "For a preset, edit a copy: refold presets NAME > recipe.yaml"


@transform("choose")
class Choose(Transform):
    """Keep only the fields that a model reads, each under its name there. It is the first step of a preset.

    Each name has candidates, and takes the first that the dataset has. A glob must then match one field only,
    and `!GLOB` matches what GLOB does not. A role's usual key, such as `action`, `observation.state` or `task`,
    also finds the field that has this role under another key. Depth, intrinsics and all else are dropped. The
    inverse gives the dataset's names back.

    Example:
        choose: {keys: {action: action, task: [language_instruction, task]}, cameras: {image: "!*wrist*"}}
    """

    keys: Mapping[str, Keys] = option({}, "Each name with its candidates.")
    cameras: Mapping[str, Keys] | Keys = option(
        {}, "The same for images. Or names and globs, to keep all the images that they match, as they are called."
    )
    optional: tuple[str, ...] = option((), "The `cameras` that may be absent. Each gets `KEY_mask`, and is then black.")

    @model_validator(mode="after")
    def _names_agree(self) -> Any:
        named = set(self.cameras) if isinstance(self.cameras, Mapping) else set()
        if not self.keys and not self.cameras:
            raise ValueError("give `keys` or `cameras`")
        if not named.issuperset(self.optional):
            raise ValueError("`optional` takes names that `cameras` gives candidates for")
        if twice := named & set(self.keys):
            raise ValueError(f"{min(twice)!r} is under both `keys` and `cameras`")
        return self

    def bind(self, schema: Schema) -> Iterable[Part]:
        sources = self._sources(schema)
        names = {old: new for new, old in sources.items() if old != new}
        steps: list[Transform] = [Select(keys=tuple(sources.values()))]
        if names:
            steps.append(Rename(keys=names))
        for step in steps:
            for part in list(step.bind(schema)):
                schema = part.reshape(schema) if isinstance(part, Op) else schema
                yield part
        for name in self.optional:
            if name not in sources:
                yield Note(f"there is no camera for {name!r}, so it is black and {mask_key(name)!r} is false.")
                blank = Field(name, "image", "uint8", _BLANK_SHAPE, "png")
                yield Compute(blank, [], lambda: np.zeros(_BLANK_SHAPE, np.uint8))
            if mask_key(name) not in schema:
                yield Compute(Field(mask_key(name), dtype="bool"), [], partial(bool, name in sources))

    def does_the_same(self, other: Choose, schema: Schema) -> bool:
        """Whether the two come to the same fields, as a preset and its later correction mostly do."""
        try:
            return self.optional == other.optional and self._sources(schema) == other._sources(schema)
        except UsageError:
            return False

    def _sources(self, schema: Schema) -> dict[str, str]:
        """Each name with the dataset's key for it."""
        images = [key for key, field in schema.items() if field.kind == "image" and not field.per_episode]
        others = [key for key, field in schema.items() if not field.is_picture]
        found = {
            name: _by_role(schema, name, candidates)
            or self._first(name, "keys", candidates, [*schema.values()], others)
            for name, candidates in self.keys.items()
        }
        if isinstance(self.cameras, Mapping):
            cameras = [schema[key] for key in images]
            found |= {name: self._first(name, "cameras", own, cameras, images) for name, own in self.cameras.items()}
        else:
            for pattern in self.cameras:
                if not (matches := _matching(pattern, images)):
                    raise MissingKeyError(f"no image matches {pattern!r}. {_offer('cameras', 'KEY', images)}")
                if taken := set(matches) & set(self.keys):
                    raise UsageError(f"{min(taken)!r} is a camera, and a name under `keys`. Choose another name.")
                found |= {key: key for key in matches}
        sources = {name: key for name, key in found.items() if key is not None}
        for name, key in sources.items():
            if (first := next(other for other in sources if sources[other] == key)) != name:
                raise UsageError(f"{key!r} would be both {first!r} and {name!r}. Take it out of the candidates of one.")
        return sources

    def _first(
        self, name: str, section: str, candidates: Sequence[str], fields: Sequence[Field], likely: Sequence[str]
    ) -> str | None:
        """The first candidate's key among `fields`. `section` and `likely` are for the message if there is none."""
        own = [field.key for field in fields if not field.is_stand_in]
        for pattern in candidates:
            if len(matches := _matching(pattern, own)) > 1:
                offer = _offer(section, f"{{{name}: KEY}}", matches)
                raise UsageError(f"more than one field could be {name!r}. {offer}")
            if matches:
                return matches[0]
        # In a mixture each source also has the cameras of the others, in black. Any of those will do.
        for pattern in candidates:
            if matches := _matching(pattern, [field.key for field in fields]):
                return matches[0]
        if name in self.optional:
            return None
        for pattern in candidates:
            if parts := [key for key in likely if key.startswith((f"{pattern}/", f"{pattern}."))]:
                raise MissingKeyError(
                    f"{pattern!r} is in parts: {listing(parts)}. Join those that make {name!r}, in the model's order, "
                    f"with a step before this one: `concat: {{keys: [...], into: {pattern}}}`. {_COPY}"
                )
        raise MissingKeyError(
            f"nothing is found for {name!r} as {listing(candidates)}. {_offer(section, f'{{{name}: KEY}}', likely)}"
        )


def _by_role(schema: Schema, name: str, candidates: Sequence[str]) -> str | None:
    """The field whose role the candidates stand for, if they find none or a role was stated that overrides them."""
    if (role := role_meant_by(candidates)) is None:
        return None
    own = [field for field in schema.values() if not field.is_stand_in]
    holders = [field.key for field in own if field.role == role]
    matches = [key for pattern in candidates for key in _matching(pattern, [field.key for field in own])]
    if matches:
        guessed = [field.key for field in guess_roles([f.replace(role=None) for f in own]) if field.role == role]
        is_usual = any(field.role == role for field in guess_roles([schema[matches[0]].replace(role=None)]))
        if not is_usual or matches[0] in holders or holders in ([], guessed):
            return None
    elif len(holders) != 1 and any(key.startswith((f"{c}/", f"{c}.")) for key in schema for c in candidates):
        return None  # It is in parts, which has a message of its own.
    return schema.only(role, f"keys: {{{name}: KEY}}").key


def _offer(section: str, value: str, keys: Sequence[str]) -> str:
    if not keys:
        return "The dataset has none. If a field is one, add `fields: {KEY: {kind: image}}`."
    return f"In this step, write `{section}: {value}` with one of: {listing(keys, 40)}. {_COPY}"


def _matching(pattern: str, keys: Sequence[str]) -> list[str]:
    if pattern in keys:
        return [pattern]
    return [key for key in keys if fnmatchcase(key, pattern.removeprefix("!")) != pattern.startswith("!")]
