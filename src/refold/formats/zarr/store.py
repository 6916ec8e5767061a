"""The files of a Zarr group, in a folder or a zip."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from refold.errors import DataError, MetadataError
from refold.storage import FileInfo, Location
from refold.utils import limits

GROUP_FILES = (".zgroup", "zarr.json")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


def buffers_at(location: Location) -> list[Location]:
    """The group itself, or those directly in a folder."""
    if _is_group(location):
        return [location]
    names = [*location.folders(), *location.files()] if location.is_folder() else []
    return [location / name for name in names if name.endswith((".zarr", ".zarr.zip")) and _is_group(location / name)]


def _is_group(location: Location) -> bool:
    if location.is_folder():
        return any((location / name).exists() for name in GROUP_FILES)
    if location.name.lower().endswith(".zip") and not location.name.endswith(".zarr.zip"):
        with suppress(*_ZIP_ERRORS), location.open() as file, zipfile.ZipFile(file) as archive:
            return any(name.rpartition("/")[2] in GROUP_FILES for name in archive.namelist())
    return location.name.endswith(".zarr.zip") and location.exists()


class Store:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._archives: dict[int, zipfile.ZipFile] = {}
        self._prefix: str | None = None
        self.files: Mapping[str, FileInfo]
        if location.is_folder():
            self.files = location.files(deep=True)
            return
        entries = {entry.filename: FileInfo(entry.file_size, 0) for entry in self._archive().infolist()}
        groups = (name for name in entries if name.rpartition("/")[2] in GROUP_FILES)
        root = min(groups, key=lambda name: name.count("/"), default="").rpartition("/")[0]
        self._prefix = prefix = f"{root}/" if root else ""
        self.files = {name.removeprefix(prefix): info for name, info in entries.items() if name.startswith(prefix)}

    def _archive(self) -> zipfile.ZipFile:
        """Each process has its own, since after a fork two would share one position in the file."""
        if os.getpid() not in self._archives:
            try:
                self._archives = {os.getpid(): zipfile.ZipFile(self.location.open())}
            except _ZIP_ERRORS as error:
                raise MetadataError(
                    f"the zip is cut short or corrupt ({error}). Restore it.", file=self.location
                ) from None
        return self._archives[os.getpid()]

    def read(self, name: str, start: int = 0, length: int = -1) -> bytes:
        if (self.files[name].size if length < 0 else length) > limits.RECORD_BYTES:
            raise DataError(f"{name} is past the limit of {limits.RECORD_BYTES >> 30} GiB.", file=self.location)
        if self._prefix is None:
            return (self.location / name).read(start, length)
        try:
            with self._archive().open(self._prefix + name) as member:
                member.seek(start)
                return member.read(length)
        except _ZIP_ERRORS as error:
            raise DataError(
                f"{name} is corrupt ({error}). Restore the zip.", cause="checksum", file=self.location
            ) from None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if name not in self.files:
            return {}
        with suppress(ValueError, RecursionError):
            if self.files[name].size <= limits.METADATA_BYTES and isinstance(data := json.loads(self.read(name)), dict):
                return data
        raise MetadataError(f"{name} is not the JSON that Zarr writes. Restore it.", file=self.location)
