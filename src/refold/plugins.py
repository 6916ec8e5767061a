"""How users add to refold. A plugin's module comes from an entry point or `--plugin`, never from data."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any, TypeVar

from refold.errors import RefoldError, UsageError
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


def load_plugin(name: str) -> None:
    """Import a module by its name, looking in the current folder too, or by the path of its file."""
    if "://" in name:
        raise UsageError("a plugin is code, so it is not fetched from a URL. Download it, and name the file.")
    path = Path(name)
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    # A plugin may import its neighbours at any time, so its folder stays on the path. No other folder is put there.
    if any((folder / f"{module.partition('.')[0]}{suffix}").exists() for suffix in ("", *all_suffixes())):
        sys.path[:] = dict.fromkeys([str(folder.resolve()), *sys.path])
    try:
        imported = importlib.import_module(module)
    except RefoldError:
        raise
    except Exception as error:
        raise UsageError(f"the plugin {name!r} cannot be imported: {type(error).__name__}: {error}") from error
    if path.suffix == ".py" and Path(imported.__file__ or "").resolve() != path.resolve():
        raise UsageError(f"the plugin {name!r} has the name of another module, or does not exist. Rename the file.")
