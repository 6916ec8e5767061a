"""Find out which format a path holds, and open it."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from refold.data.dataset import Dataset
from refold.errors import MetadataError, UsageError, listing, suggest
from refold.formats import hub
from refold.formats.base import FORMATS
from refold.formats.provenance import WORK_FOLDER, Provenance
from refold.storage import Location, PathLike, as_location


def open(path: PathLike | Location, split: str | None = None, *, anonymous: bool = False, **options: Any) -> Dataset:
    """Open a dataset lazily. `split` is a name or an expression such as `train[:90%]`; None means all of them.

    `path` may be a URL such as `s3://BUCKET/FOLDER`, `gs://BUCKET/FOLDER` or `hf://datasets/OWNER/NAME`. With
    `anonymous`, a public bucket is read without credentials. Further options go to the format's reader.
    """
    name = None
    if isinstance(path, str) and path.startswith(hub.PREFIX):
        path, name = hub.fetch(path)
    location = as_location(path, anonymous=anonymous).as_source()
    if not location.exists():
        siblings = []
        with suppress(OSError):  # The folder above may be none of the user's business.
            siblings = location.parent.folders()
        hint = suggest(location.name, siblings) if 0 < len(siblings) < 1000 else ""
        raise UsageError(f"there is nothing at {location}. {hint if hint.startswith('Did') else 'Check the path.'}")
    formats = (FORMATS[name]() for last in (False, True) for name in FORMATS if last == FORMATS[name].IS_LAST_RESORT)
    found = next((candidate for candidate in formats if candidate.recognises(location)), None)
    if found is None:
        raise _not_a_dataset(location)
    reader = found.reader(location, **options)
    reader.name = name or reader.name
    provenance = Provenance.read(reader.folder)
    if provenance is None or provenance.manifest not in reader.files:
        return Dataset(reader, split)
    return Dataset(reader, split, provenance.with_meanings(reader.schema), provenance.history, provenance.remembered)


def _not_a_dataset(location: Location) -> Exception:
    inner = location.folders()
    if WORK_FOLDER in inner or any((location / name / WORK_FOLDER).is_folder() for name in inner):
        return MetadataError("this is an unfinished rewrite. Run the same command again to finish it.", file=location)
    hint = f"It holds the folders {listing(inner)}: point to one dataset." if inner else "Point to a dataset's folder."
    if archive := re.search(r"\.(zip|tar)$", location.name.lower()):
        hint = f"Unpack it, or name a folder inside it: {archive[1]}://FOLDER::{location}"
    return UsageError(f"{location} is not a dataset in a known format ({listing(FORMATS)}). {hint}")
