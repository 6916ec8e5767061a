"""Where in the cache a source's values belong. The name covers all that decides them, so none is ever stale."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from refold._version import __version__
from refold.data.dataset import Dataset
from refold.formats.base import FORMATS
from refold.loader.user_code import user_code
from refold.recipe.steps import Listed
from refold.storage import PathLike
from refold.storage.cache import TEMPORARY, VERSION, Entry, cache_folder
from refold.utils.fingerprint import fingerprint

_OF_A_CACHE = re.compile(r"(^|/)((columns|pictures)/\w+-[0-9a-f]{12}-[0-9a-f]{24}/|index/[0-9a-f]{24}\.npz$)")
_WEEK_SECONDS = 7 * 24 * 3600


class Cache(NamedTuple):
    """A loader's cache, which its copies in other processes are given too."""

    folder: Path
    token: str
    """Names the entries that no later run may use."""

    @classmethod
    def of(cls, given: bool | PathLike | Cache) -> Cache | None:
        if isinstance(given, Cache):
            return given
        if not given:
            return None
        return cls(cache_folder() if given is True else Path(given).expanduser().absolute(), secrets.token_hex(6))

    def temporary_entry(self, what: Any) -> Entry:
        entry = Entry(self.folder / "pictures" / f"{TEMPORARY}-{self.token}-{fingerprint(what)}", is_durable=False)
        entry.remove_after_last_use()
        return entry


class SourceIdentity:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._locations = [str(source.location.resolve()) for source in dataset.reader.sources]

    @cached_property
    def _files(self) -> str:
        reader = self._dataset.reader
        files = {name: info for name, info in reader.files.items() if not _OF_A_CACHE.search(name)}
        # A copy may bring an old size and time along, but the system sets the time of the change itself.
        changed = [_changed(str(reader.locate(name))) for name in sorted(files)]
        return fingerprint([VERSION, __version__, files, changed])

    def entry(self, root: Path, steps: Sequence[Listed], what: Any) -> Entry | None:
        """For `what` these steps make of the source. None if a later run could not tell whether it still holds."""
        dataset, reader = self._dataset, self._dataset.reader
        if not reader.is_stored or not all(step.transform.is_repeatable for step in steps):
            return None
        formats = [FORMATS[source.format] for source in reader.sources if source.format in FORMATS]
        readers = [type(source) for source in (reader, *reader.sources)]
        code = user_code([*formats, *readers, *(each for step in steps for each in step.transform.code())])
        if code is None:
            return None
        options = repr([(source.format, sorted(source.options.items())) for source in reader.sources])
        made = [(t.identity(), getattr(t, "state", None), t.assets()) for t in (step.transform for step in steps)]
        asked = fingerprint([dataset.selection, dataset.history, made, code, what])
        return Entry(root / f"{fingerprint([self._locations, options])[:12]}-{self._files[:12]}-{asked}")

    def create(self, entry: Entry, what: str) -> None:
        """Make room for it by removing what was kept of the source before its files changed."""
        place, files, _ = entry.folder.name.split("-")
        for other in entry.folder.parent.glob(f"{place}-*") if place != TEMPORARY else ():
            if other.name.split("-")[1] != files and not _may_serve_another_machine(Entry(other)):
                shutil.rmtree(other, ignore_errors=True)
        source = ", ".join(dict.fromkeys(self._locations))
        entry.create({"source": source, "what": what, "host": socket.gethostname(), "time": time.time()})


def _may_serve_another_machine(entry: Entry) -> bool:
    """The nodes of a cluster may share a cache folder, while each has its own copy of a dataset under one path."""
    about = entry.about
    return about.get("host") != socket.gethostname() and time.time() < float(about.get("time", 0)) + _WEEK_SECONDS


def _changed(path: str) -> int | None:
    try:
        return None if "://" in path else os.stat(path).st_ctime_ns  # noqa: PTH116
    except OSError:
        return None
