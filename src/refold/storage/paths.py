"""From a path or a URL, as a user writes it, to the storage that holds it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from refold.errors import UsageError
from refold.storage.disk import OnDisk
from refold.storage.location import Location, PathLike

_URL_WITH_ONE_SLASH = re.compile(r"[A-Za-z][A-Za-z0-9]{1,7}:/")


def as_location(where: PathLike | Location, *, anonymous: bool = False) -> Location:
    if isinstance(where, Location):
        return where
    text = re.sub("^file:(//localhost(?=/)|//|(?=/))", "", os.fspath(where), flags=re.IGNORECASE)
    if "://" not in text:
        if slip := _URL_WITH_ONE_SLASH.match(text):
            raise UsageError(f"{slip[0]} lacks a slash. Write {slip[0]}/, and keep a URL out of `pathlib.Path`.")
        return OnDisk(Path(text).expanduser())
    from refold.storage.remote import Remote

    return Remote.at(text, anonymous)
