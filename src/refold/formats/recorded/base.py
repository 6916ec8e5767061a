"""What the formats of raw recordings, and their readers, have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

from refold.data.dataset import LeftOut, Reader
from refold.errors import DataError, MetadataError, redirect_warnings, warn
from refold.formats.base import Format
from refold.formats.recorded.files import files_at, name_of
from refold.storage import Location
from refold.transforms.options import Options, option

T = TypeVar("T")
R = TypeVar("R")
RESTORE = "Restore it if you have a sound copy. Otherwise `refold run --skip-bad` keeps the other episodes."


def first_readable(candidates: Iterable[T], read: Callable[[T], R]) -> tuple[T, R]:
    """One damaged recording must not keep the others from opening."""
    errors = []
    for candidate in candidates:
        try:
            return candidate, read(candidate)
        except DataError as error:
            errors.append(error)
    raise none_readable(errors)


def none_readable(errors: Sequence[DataError]) -> MetadataError:
    return MetadataError(errors[0].message, cause=errors[0].cause, **errors[0].place)


def _split(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    return [item for part in given.removeprefix("[").removesuffix("]").split(",") if (item := part.strip(" '\""))]


Texts = Annotated[tuple[str, ...], BeforeValidator(_split)]


class RecordingOptions(Options):
    fps: float | None = option(None, "The frame rate.", ge=0.001, le=100_000)
    skip: Texts = ()

    def skips(self, key: str) -> bool:
        return any(fnmatchcase(key, glob) or key.startswith(f"{glob}/") or key == glob for glob in self.skip)


class Recordings(Format):
    """No one file marks these, so the formats that have such a file are tried first."""

    FALLBACK_RANK = 3
    TAKES_RATE = True

    def side_files(self, reader: Reader) -> Sequence[str]:
        return reader.other_files if isinstance(reader, RecordingReader) else ()


class RecordingReader(Reader):
    has_roles = True
    other_files: Sequence[str] = ()

    def __init__(self, location: Location, options: Mapping[str, Any]) -> None:
        self.location, self.options, self.name = location, options, name_of(location)
        self.folder, self.files = files_at(location)
        self.left_out = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (type(self), self.location, self.options)

    def use_files(self, names: Iterable[str]) -> None:
        """Say which files it reads. The others are not the dataset's."""
        listed = self.files
        found = ((name, listed.get(name) or (self.folder / name).info()) for name in dict.fromkeys(names))
        self.files = {name: info for name, info in found if info}
        self.other_files = [name for name in listed if name not in self.files]

    def leave_out(self, what: str, frames: int = 0) -> None:
        self.left_out = [*self.left_out, LeftOut(what, frames=frames)]
        warn(f"left out of {self.name}: {what}.")


def _reopened(reader: type[RecordingReader], location: Location, options: Mapping[str, Any]) -> Reader:
    with redirect_warnings():  # They were told when it was first opened.
        return reader(location, options)
