"""Where in the cache a source's values belong. The name covers all that decides them, so none is ever stale."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from refold._version import __version__
from refold.data.dataset import Dataset
from refold.formats.base import FORMATS
from refold.recipe.steps import Listed
from refold.storage.cache import VERSION, Entry
from refold.utils.fingerprint import fingerprint, own_source_code


class SourceIdentity:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.location = str(dataset.reader.location.resolve())

    @cached_property
    def _files(self) -> str:
        reader = self._dataset.reader
        # A copy may bring an old size and time along, but the system sets the time of the change itself.
        changed = [] if reader.is_remote else [_changed(str(reader.locate(name))) for name in reader.files]
        return fingerprint([VERSION, __version__, reader.files, changed])

    def entry(self, root: Path, steps: Sequence[Listed], what: Any) -> Entry | None:
        """For `what` these steps make of the source. None if a later run could not tell whether it still holds."""
        dataset, reader = self._dataset, self._dataset.reader
        formats = [FORMATS[source.format] for source in reader.sources if source.format in FORMATS]
        code = own_source_code([*formats, *(each for step in steps for each in step.transform.code())])
        if not reader.is_stored or "" in code or not all(step.transform.is_repeatable for step in steps):
            return None
        options = repr([sorted(source.options.items()) for source in reader.sources])
        made = [(step.transform.identity(), getattr(step.transform, "state", None)) for step in steps]
        asked = fingerprint([options, dataset.spans, dataset.schema.to_dict(), dataset.history, made, code, what])
        return Entry(root / f"{fingerprint(self.location)[:12]}-{self._files[:12]}-{asked}")

    def create(self, entry: Entry, what: str) -> None:
        """Make room for it by removing what was kept of the source before its files changed."""
        place, files, _ = entry.folder.name.split("-")
        for other in entry.folder.parent.glob(f"{place}-*"):
            if other.name.split("-")[1] != files:
                shutil.rmtree(other, ignore_errors=True)
        entry.create({"source": self.location, "what": what})


def _changed(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns  # noqa: PTH116
    except OSError:
        return None
