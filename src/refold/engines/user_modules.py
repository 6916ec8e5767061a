"""The user's own modules, carried to workers that lack them. Installed packages are only checked."""

from __future__ import annotations

import atexit
import hashlib
import importlib
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from refold.errors import UsageError

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_installed: dict[str, Mapping[str, bytes]] = {}


class UserModules(NamedTuple):
    sources: Mapping[str, Mapping[str, bytes]]
    """By the folder that they are imported from, and then by their paths below it."""
    digests: Mapping[str, str]
    """Of the modules that register steps, by name. They show where a node has another release of a plugin."""

    @classmethod
    def of(cls, names: Iterable[str]) -> UserModules:
        """These modules, and all that were imported from the same folders, where their helpers are."""
        foreign = [n for n in names if n and n.partition(".")[0] not in ("refold", *sys.stdlib_module_names)]
        files = {name: file for name in foreign if name != "__main__" and (file := _file_of(name))}
        roots = {_root_of(name) for name, file in files.items() if not _PACKAGE_FOLDERS & set(file.parts)}
        sources = {str(root): dict(_sources_in(root)) for root in roots if root}
        registering = (name for name, file in files.items() if b"refold" in file.read_bytes())
        return cls(sources, {name: _digest(name) for name in registering})

    def install(self) -> None:
        for root, sources in self.sources.items():
            # An equal copy is best, since it has beside it any files that the code reads.
            equal = next((folder for folder in (root, *sys.path) if _holds(folder, sources)), None)
            sys.path.insert(0, _written(sources) if equal is None else equal)
            if _installed.get(root, sources) != sources:  # A worker outlives the user's edit in a notebook.
                for name in _installed[root]:
                    sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
            _installed[root] = sources
        importlib.invalidate_caches()
        for name, digest in self.digests.items():
            importlib.import_module(name)
            if _digest(name) != digest:
                raise UsageError(f"its copy of your module {name!r} is another version. Install the same.")


def _file_of(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return Path(file).absolute() if isinstance(file, str) and file.endswith(".py") else None


def _root_of(name: str) -> Path | None:
    file = _file_of(name)
    depth = name.count(".") + (file is not None and file.name == "__init__.py")
    return file.parents[depth] if file and depth < len(file.parents) else None


def _sources_in(root: Path) -> Iterator[tuple[str, bytes]]:
    for name in list(sys.modules):
        file = _file_of(name)
        if file and name != "__main__" and name.partition(".")[0] != "refold" and _root_of(name) == root:
            # A package may import the rest of itself later.
            for each in file.parent.rglob("*.py") if file.name == "__init__.py" and "." not in name else [file]:
                yield each.relative_to(root).as_posix(), each.read_bytes()


def _digest(name: str) -> str:
    file = _file_of(name)
    return hashlib.sha256(file.read_bytes()).hexdigest() if file else ""


def _holds(folder: str, sources: Mapping[str, bytes]) -> bool:
    return all(Path(folder, name).is_file() and Path(folder, name).read_bytes() == sources[name] for name in sources)


def _written(sources: Mapping[str, bytes]) -> str:
    folder = tempfile.mkdtemp(prefix="refold-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, text in sources.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text)
    return folder
