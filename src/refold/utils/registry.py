"""Names for transforms, functions and formats. Recipes and datasets hold names, never import paths."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Generic, TypeVar

from refold.errors import RefoldError, UsageError, located, suggest, warn

T = TypeVar("T")
ENTRY_POINT_GROUP = "refold.plugins"
LOADED_AT_NS = time.time_ns()
"""A plugin's file that changed after this may not be the code that runs."""


class Registry(Generic[T]):
    """Our own entries register themselves when the modules of `packages` are imported, on first need."""

    def __init__(self, noun: str, packages: Sequence[str] = (), later_names: Collection[str] = ()) -> None:
        self._later_names = later_names
        self._noun = noun
        self._packages = packages
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        if not _origin(entry).startswith("refold."):
            self._load_ours()
        # The same definition may come again: a notebook cell that is rerun, a module that is reloaded.
        if name in self._entries and _origin(self._entries[name]) != _origin(entry):
            owner = _origin(self._entries[name])
            if name not in self._later_names or not owner.startswith("refold."):
                raise UsageError(f"the {self._noun} {name!r} is already registered by {owner}. Choose another name.")
            warn(f"refold has a {self._noun} {name!r} too, and yours takes its place. Rename yours to use both.")
        self._entries[name] = entry

    def __contains__(self, name: str) -> bool:
        # Cheapest first, since every command pays for this at its start.
        for package in self._packages:
            if name not in self._entries and name in _modules_of(package):
                importlib.import_module(f"{package}.{name}")
        if name not in self._entries:
            self._load_ours()
        if name not in self._entries:
            _load_plugins()
        return name in self._entries

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise UsageError(
                f"no {self._noun} {name!r}. {suggest(name, self)} If it is your own, pass --plugin MODULE."
            )
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        """Ours first. Installed plugins are imported only if the caller gets that far."""
        self._load_ours()
        known = list(self._entries)
        yield from known
        _load_plugins()
        yield from [name for name in self._entries if name not in known]

    def _load_ours(self) -> None:
        for package in self._packages:
            for module in _modules_of(package):
                importlib.import_module(f"{package}.{module}")


@functools.cache
def _modules_of(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]


def _origin(entry: object) -> str:
    return f"{getattr(entry, '__module__', '')}.{getattr(entry, '__qualname__', '')}"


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


def _load_plugins() -> None:
    _load_entry_points()
    _load_listed(os.environ.get("REFOLD_PLUGINS", ""))


@functools.cache
def _load_listed(names: str) -> None:
    with located(file="REFOLD_PLUGINS"):
        for name in filter(None, map(str.strip, names.replace(os.pathsep, ",").split(","))):
            load_plugin(name)


@functools.cache
def _load_entry_points() -> None:
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            warn(f"the installed plugin {entry_point.name!r} could not be loaded: {error!r}")
