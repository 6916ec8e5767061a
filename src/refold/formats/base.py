"""What a storage format must provide, and the registry of formats."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from refold.data.dataset import Dataset, Reader
from refold.data.episode import Episode
from refold.data.errors import UsageError
from refold.data.registry import Registry
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.data.storage import Location

T = TypeVar("T")
R = TypeVar("R")


class Task(NamedTuple):
    """A run of source episodes that is written, and committed, as one."""

    number: int
    span: Span
    files: tuple[str, ...]
    """The source files that it reads."""
    size: int
    """About how many bytes of them."""


@dataclass(frozen=True)
class Output:
    """What a writer is asked to make."""

    source: Dataset
    schema: Schema
    folder: Location
    tasks: Sequence[Task]
    options: Mapping[str, Any]
    """Those of the writer's `OPTIONS` that the user gave."""
    is_copy: bool
    """No step changes or drops anything."""


class Spread(Protocol):
    """`map`, in order, with the help of whichever workers have nothing else to do."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]: ...


class Sink(ABC):
    """Takes the episodes of one task."""

    @abstractmethod
    def add(self, episode: Episode) -> None:
        """If it raises a `DataError`, the sink must be as it was before, so that the episode can be skipped."""

    @abstractmethod
    def close(self) -> Written: ...


class Written(NamedTuple):
    files: Sequence[str]
    """Relative to the output folder."""
    facts: Any = None
    """JSON for `Writer.finish`."""


class Writer(ABC):
    """Making one checks that the format can hold the output, and writes nothing.

    A task must give the same bytes whenever, and however often, it runs.
    """

    OPTIONS: ClassVar[tuple[str, ...]] = ()
    TAKES_ROWS: ClassVar[bool] = False
    """Its sink writes the same for a block of a table's rows as for each of them in turn."""

    manifest: str
    """The file whose existence makes the folder a dataset."""
    patterns: Sequence[str]
    """Globs that cover every file it may write, and as few others as possible."""
    losses: Sequence[str] = ()
    """What the format cannot hold. Any stops the run, unless the user allows it."""
    notes: Sequence[str] = ()

    def __init__(self, output: Output) -> None:
        self.output = output

    @abstractmethod
    def open(self, task: Task, spread: Spread) -> AbstractContextManager[Sink]: ...

    @abstractmethod
    def finish(self, written: Sequence[Written]) -> Finished:
        """Write all that depends on every task, except the manifest. It may be interrupted and called again."""


class Finished(NamedTuple):
    manifest: bytes | Location
    """Its content, or a file in the work folder that holds it."""
    files: Iterable[str]
    """Every other file of the dataset. Whatever else matches the patterns is removed."""


class Format(ABC):
    """Keep the module of a format light, and import its reader and writer when they are asked for."""

    IS_LAST_RESORT: ClassVar[bool] = False
    """It has no file that marks it for certain, so it is tried after all that have."""

    @abstractmethod
    def recognises(self, location: Location) -> bool: ...

    @abstractmethod
    def reader(self, location: Location, **options: Any) -> Reader: ...

    def writer(self) -> type[Writer]:
        raise UsageError("this format can be read but not written. Choose another with --to.")


FORMATS: Registry[type[Format]] = Registry("format", "refold.formats")
