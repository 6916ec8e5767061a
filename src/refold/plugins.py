"""How users add to refold. A plugin's module comes from an entry point, `--plugin` or REFOLD_PLUGINS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from refold.errors import UsageError
from refold.formats.base import FORMATS, Format
from refold.transforms.base import Transform, transform
from refold.transforms.keys.map import FUNCTIONS

T = TypeVar("T", bound=Callable[..., Any])


def register(name: str) -> Callable[[T], T]:
    """Decorate a transform, a format or a function for `map`, so that recipes and commands can call it by `name`."""

    def add(entry: T) -> T:
        if isinstance(entry, type) and issubclass(entry, Transform):
            transform(name)(entry)
        elif isinstance(entry, type) and issubclass(entry, Format):
            FORMATS.add(name, entry)
        elif callable(entry) and not isinstance(entry, type):
            FUNCTIONS.add(name, entry)
        else:
            raise UsageError(f"{entry!r} is no Transform, Format or function, so it cannot be registered.")
        return entry

    if not isinstance(name, str):
        raise UsageError('`register` needs a name: @refold.register("my_step").')
    return add
