"""What decides the results of a user's own steps and formats, as far as a later run can tell."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from refold.utils.registry import LOADED_AT_NS

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def user_code(used: Iterable[Any]) -> dict[str, Any] | None:
    """The source and the constants of their modules, and of the user's other modules that those import.

    None if that would not settle what they do.
    """
    foreign = [code for code in used if not _is_within(str(getattr(code, "__module__", "")), ["refold"])]
    # A closure, a partial or a callable object holds values that no source shows.
    if not all(_is_plain(code) and code.__module__ in sys.modules for code in foreign):
        return None
    waiting = [sys.modules[code.__module__] for code in foreign]
    packages = {module.__name__.partition(".")[0] for module in waiting}
    found: dict[str, Any] = {}
    while waiting:
        module = waiting.pop()
        if module.__name__ in found:
            continue
        if (source := _source(module)) is None:
            return None
        values = {name: value for name, value in vars(module).items() if not name.startswith("__")}
        found[module.__name__] = [source, {name: repr(value) for name, value in values.items() if _is_constant(value)}]
        waiting += [each for each in map(_module_of, values.values()) if each and _is_users(each, packages)]
    return found


def _is_within(name: str, packages: Iterable[str]) -> bool:
    return name.partition(".")[0] in packages


def _is_plain(code: Any) -> bool:
    return (inspect.isfunction(code) or inspect.isclass(code)) and "<" not in code.__qualname__


def _source(module: ModuleType) -> str | None:
    """None for a script or a notebook, whose variables differ from run to run, and for a file edited since it ran."""
    file = vars(module).get("__file__")
    if not file or module is sys.modules.get("__main__"):
        return None
    try:
        return None if Path(file).stat().st_ctime_ns > LOADED_AT_NS else Path(file).read_bytes().hex()
    except OSError:
        return None


def _is_constant(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return bool(value) and all(map(_is_constant, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | Path)


def _module_of(value: Any) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    return sys.modules.get((value if inspect.isfunction(value) or inspect.isclass(value) else type(value)).__module__)


def _is_users(module: ModuleType, packages: Iterable[str]) -> bool:
    file = vars(module).get("__file__")
    if not file or _is_within(module.__name__, ["refold", *sys.stdlib_module_names]):
        return False
    return _is_within(module.__name__, packages) or not _PACKAGE_FOLDERS & set(Path(file).parts)
