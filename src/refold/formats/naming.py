"""Name fields by what they mean, for a source whose keys no trainer knows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from refold.data.field import Field, last_name


class Naming(NamedTuple):
    """A format's usual keys. `{}` stands for what tells a field from the others of its sort."""

    camera: str
    state: str
    one_of_states: str
    action: str
    one_of_actions: str

    def keys(self, fields: Sequence[Field]) -> dict[str, str]:
        """The new keys of the cameras, depth maps, states and actions among `fields`."""
        named = list(self._named([field for field in fields if not field.per_episode]))
        counts = Counter(template.format(name) for _, template, name in named)
        # A camera and a state may both be called `left`. Then their whole keys tell them apart.
        return {
            key: template.format(name if counts[template.format(name)] == 1 else re.sub("[/.]", "_", key))
            for key, template, name in named
        }

    def _named(self, fields: Sequence[Field]) -> Iterator[tuple[str, str, str]]:
        cameras = _short_names([field.key for field in fields if field.kind == "image"])
        yield from ((key, self.camera, name) for key, name in cameras.items())
        depths = {field.key: field for field in fields if field.kind == "depth"}
        for key, name in _short_names(list(depths)).items():
            if "depth" not in name.lower() or (last_name(key).lower() == "depth" and len(cameras) > 1):
                beside = cameras.get(depths[key].camera or "", name)
                name = beside if "depth" in beside.lower() else f"{beside}_depth"
            yield key, self.camera, name
        templates = {"state": (self.state, self.one_of_states), "action": (self.action, self.one_of_actions)}
        for role, (one, several) in templates.items():
            names = _short_names([field.key for field in fields if field.role == role and not field.is_picture])
            yield from ((key, one if len(names) == 1 else several, name) for key, name in names.items())


def _short_names(keys: Sequence[str]) -> dict[str, str]:
    """The last part that tells the keys apart. If no one part does, all those between their shared ends."""
    paths = [re.split("[/.]", key) for key in keys]
    for back in range(1, max(map(len, paths), default=0) + 1):
        names = [path[max(0, len(path) - back)] for path in paths]
        if len(set(names)) == len(names):
            return dict(zip(keys, names, strict=True))
    start, end = _shared_parts(paths), _shared_parts(path[::-1] for path in paths)
    return {key: "_".join(path[start : len(path) - end] or path) for key, path in zip(keys, paths, strict=True)}


def _shared_parts(paths: Iterable[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
