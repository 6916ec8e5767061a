"""Find out which format a path holds, and open it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from refold.data.dataset import Dataset
from refold.errors import MetadataError, UsageError, listing, suggest
from refold.formats.base import FORMATS, Format
from refold.formats.provenance import WORK_FOLDER, Provenance
from refold.storage import Location, PathLike, as_location


def open(
    path: PathLike | Location,
    split: str | None = None,
    *,
    anonymous: bool = False,
    format: str | None = None,
    **options: Any,
) -> Dataset:
    """Open a dataset lazily. `split` is a name or an expression such as `train[:90%]`; None means all of them.

    `path` may be a URL such as `s3://BUCKET/FOLDER`, `gs://BUCKET/FOLDER` or `hf://datasets/OWNER/NAME`. With
    `anonymous`, a public bucket is read without credentials. `format` names the format where several would take
    the path. Further options go to the format's reader.
    """
    return open_at_rate(None, path, split, anonymous=anonymous, format=format, **options)


def open_at_rate(
    rate: float | None,
    path: PathLike | Location,
    /,
    split: str | None = None,
    *,
    anonymous: bool = False,
    format: str | None = None,
    **options: Any,
) -> Dataset:
    """`rate` is what --fps says. It goes to a format that takes one."""
    if isinstance(path, str) and path.startswith("hf://"):
        from refold.storage.hub.locating import locate

        path = locate(path, "dataset")
    location = as_location(path, anonymous=anonymous).as_source()
    if not location.exists():
        siblings = []
        with suppress(OSError):  # The folder above may be none of the user's business.
            siblings = location.parent.folders()
        hint = suggest(location.name, siblings) if 0 < len(siblings) < 1000 else ""
        raise UsageError(f"there is nothing at {location}. {hint if hint.startswith('Did') else 'Check the path.'}")
    candidates = _formats() if format is None else [FORMATS[format]()]
    found = next((candidate for candidate in candidates if candidate.recognises(location)), None)
    if found is None:
        raise _not_a_dataset(location, format)
    if rate is not None and found.TAKES_RATE:
        options.setdefault("fps", rate)
    # Our own formats read only what they need. Another may hand the path to a library that knows only disks.
    readable = location if type(found).__module__.startswith("refold.") else location.cached_copy()
    dataset = open_as(found, readable, split, options)
    if readable is not location and dataset.reader.name == readable.name:  # A cache has its own names for folders.
        dataset.reader.name = location.name
    return dataset


def _formats() -> Iterator[Format]:
    """Installed plugins are imported only if none of the formats before them is sure of the path."""
    yield from (FORMATS[name]() for name in FORMATS if not FORMATS[name].FALLBACK_RANK)
    fallbacks = [FORMATS[name]() for name in FORMATS if FORMATS[name].FALLBACK_RANK]
    yield from sorted(fallbacks, key=lambda format: format.FALLBACK_RANK)


def open_as(format: Format, location: Location, split: str | None, options: Mapping[str, Any]) -> Dataset:
    reader = format.reader(location, **options)
    reader.options = options
    if not hasattr(reader, "format"):
        reader.format = format.name
    provenance = Provenance.read(reader.folder)
    if provenance is None or provenance.manifest not in reader.files:
        return Dataset(reader, split, history=reader.history)
    return Dataset(reader, split, provenance.with_meanings(reader.schema), provenance.history, provenance.remembered)


def _not_a_dataset(location: Location, format: str | None) -> Exception:
    inner = location.folders()
    if WORK_FOLDER in inner or any((location / name / WORK_FOLDER).is_folder() for name in inner):
        return MetadataError("this is an unfinished rewrite. Run the same command again to finish it.", file=location)
    hint = f"It holds the folders {listing(inner)}: point to one dataset." if inner else "Point to a dataset's folder."
    hint += " For a format of your own, add --plugin."
    if archive := re.search(r"\.(zip|tar)$", location.name.lower()):
        hint = f"Unpack it, or name a folder inside it: {archive[1]}://FOLDER::{location}"
    return UsageError(f"{location} is not a dataset in a known format ({format or listing(FORMATS)}). {hint}")
