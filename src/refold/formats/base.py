"""What a storage format must provide, and the registry of formats."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from refold.data.dataset import Dataset, Reader
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.engines.tasks import Task
from refold.errors import UsageError, listing
from refold.storage import Location
from refold.utils.registry import Registry

T = TypeVar("T")
R = TypeVar("R")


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
    computed: Collection[str] = ()
    """The keys whose values some step has changed or made."""


class EpisodeSurvey(NamedTuple):
    """What a writer finds in one episode during the survey."""

    facts: Any = None
    """JSON for `Writer.arrange`."""
    notes: Sequence[str] = ()
    losses: Sequence[str] = ()
    is_held: bool = True
    """False if one of the losses is the episode itself."""


class KeptEpisode(NamedTuple):
    """An episode that will be written."""

    position: int
    """In its split of the source."""
    length: int
    facts: Any


class ParallelMap(Protocol):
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
    RECOMPUTED_KEYS: ClassVar[Collection[str]] = ()
    """The keys that it works out anew, so that nothing is lost if merged sources differ in them."""
    NEEDS_SURVEY: ClassVar[bool] = False
    """It must know all episodes before it writes any: `survey` sees each, and then `arrange` is called."""

    manifest: str
    """The file whose existence makes the folder a dataset."""
    patterns: Sequence[str]
    """Globs that cover every file it may write, and as few others as possible."""
    losses: Sequence[str] = ()
    """What the format cannot hold. Any stops the run, unless the user allows it."""
    notes: Sequence[str] = ()
    stored: Mapping[str, Field] = {}
    """By their keys in the output's schema, any fields that it stores under another key or in another way."""
    remembered: Mapping[str, Any] = {}
    """What the source's format said about the dataset, for `refold.json` to keep until it is converted back."""

    def __init__(self, output: Output) -> None:
        self.output = output

    def recorded_schema(self) -> Schema:
        """The fields under the keys that its reader will give them."""
        return self.output.schema.portable()

    def survey(self, episode: Episode, thorough: bool) -> EpisodeSurvey:
        """If `thorough`, raise every `DataError` that writing would, since a numbered episode cannot be skipped."""
        return EpisodeSurvey()

    def arrange(self, seen: Sequence[Sequence[KeptEpisode]]) -> Iterable[Any]:
        """Takes the episodes of each task. Yields for each, as JSON, all that it must know about the others."""
        return [None] * len(seen)

    @abstractmethod
    def open(self, task: Task, parallel_map: ParallelMap, arrangement: Any) -> AbstractContextManager[Sink]:
        """This may be another machine's writer, which has seen nothing but the task's `arrangement`."""

    def gather(self, written: Sequence[Written], parallel_map: ParallelMap) -> None:  # noqa: B027
        """Work for `finish` that several workers can share. It is called just before."""

    @abstractmethod
    def finish(self, written: Sequence[Written]) -> Finished:
        """Write all that depends on every task, except the manifest. It may be interrupted and called again.

        `written` is read from a file as it is used, so keep no more of it than is needed.
        """


class Finished(NamedTuple):
    manifest: bytes | Location
    """Its content, or a file in the work folder that holds it."""
    files: Iterable[str]
    """Every other file of the dataset. Whatever else matches the patterns is removed."""
    parts: Mapping[str, str] = {}
    """Folders inside that are datasets of their own, with their manifests. Each gets a `refold.json` too."""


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


FORMATS: Registry[type[Format]] = Registry("format", ["refold.formats"])


def refuse_options(what: str, options: Mapping[str, Any]) -> None:
    if options:
        raise UsageError(f"{what} has no options, but got {listing(options)}.")
