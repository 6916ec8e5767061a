"""What a storage format must provide, and the registry of formats."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from refold.data.dataset import Dataset, Reader
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.engines.tasks import Task
from refold.errors import UsageError, listing, located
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
    by_meaning: bool = False
    """The keys are not those of the source's format, so the fields are named by what they mean."""
    inputs: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each key that some step has moved or made, the source's keys that it comes from."""
    cuts_frames: bool = False
    """Some step may leave out frames of an episode that it keeps."""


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


class Writer:
    """Writes a format. The simplest sets `manifest` and `suffix`, and defines `encode`.

    It then writes a file for each episode, and last the manifest, as JSON with the `fps` and, under `splits`, each
    split's files in order. A writer of any other layout overrides `open` and `finish`, as refold's own do.

    Making one checks that the format can hold `output.schema`, and writes nothing. A task must give the same bytes
    whenever, and however often, it runs.
    """

    OPTIONS: ClassVar[tuple[str, ...]] = ()
    TAKES_ROWS: ClassVar[bool] = False
    """Its sink writes the same for a block of a table's rows as for each of them in turn."""
    RECOMPUTED_KEYS: ClassVar[Collection[str]] = ()
    """The keys that it works out anew, so that nothing is lost if merged sources differ in them."""
    OPTIONAL_KEYS: ClassVar[Collection[str]] = ()
    """The keys that only some of the merged sources need have. The others' episodes come without those columns."""
    NEEDS_SURVEY: ClassVar[bool] = False
    """It must know all episodes before it writes any: `survey` sees each, and then `arrange` is called."""

    manifest = "episodes.json"
    """The file whose existence makes the folder a dataset."""
    suffix: ClassVar[str] = ""
    """Of the files that hold what `encode` returns, such as `.npz`."""
    patterns: Sequence[str]
    """Globs that cover every file it may write, and as few others as possible."""
    losses: Sequence[str] = ()
    """What the format cannot hold. Any stops the run, unless the user allows it."""
    notes: Sequence[str] = ()
    stored: Mapping[str, Field] = {}
    """By their keys in the output's schema, any fields that it stores under another key or in another way."""
    remembered: Mapping[str, Any] = {}
    """What the source's format said about the dataset, for `refold.json` to keep until it is converted back."""
    followed: Collection[str] = ()
    """The keys whose references to frames and fields it keeps true by itself."""
    needs_source_frames = False
    """It asks of each episode which of the source's frames it holds."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.patterns = [self.manifest, f"*/episode-*{self.suffix}"]

    def encode(self, episode: Episode) -> bytes:
        """The content of an episode's file."""
        raise NotImplementedError

    def recorded_schema(self) -> Schema:
        """The fields under the keys that its reader will give them."""
        return self.output.schema.portable()

    def survey(self, episode: Episode, thorough: bool) -> EpisodeSurvey:
        """If `thorough`, raise every `DataError` that writing would, since a numbered episode cannot be skipped."""
        return EpisodeSurvey()

    def arrange(self, kept: Sequence[Sequence[KeptEpisode]]) -> Iterable[Any]:
        """Takes the episodes of each task. Yields for each, as JSON, all that it must know about the others."""
        return [None] * len(kept)

    def open(self, task: Task, parallel_map: ParallelMap, arrangement: Any) -> AbstractContextManager[Sink]:
        """This may be another machine's writer, which has seen nothing but the task's `arrangement`."""
        return nullcontext(_FilePerEpisode(self, task))

    def gather(self, written: Sequence[Written], parallel_map: ParallelMap) -> None:
        """Work for `finish` that several workers can share. It is called just before."""

    def finish(self, written: Sequence[Written]) -> Finished:
        """Write all that depends on every task, except the manifest. It may be interrupted and called again.

        `written` is read from a file as it is used, so keep no more of it than is needed.
        """
        splits: dict[str, list[str]] = {}
        for task, own in zip(self.output.tasks, written, strict=True):
            splits.setdefault(task.span.split, []).extend(own.files)
        manifest = json.dumps({"version": 1, "fps": self.output.schema.fps, "splits": splits}, indent=2)
        return Finished(manifest.encode() + b"\n", [name for names in splits.values() for name in names])


class _FilePerEpisode(Sink):
    def __init__(self, writer: Writer, task: Task) -> None:
        self._writer, self._task = writer, task
        self._names: list[str] = []

    def add(self, episode: Episode) -> None:
        name = f"{self._task.span.split}/episode-{self._task.number:05}-{len(self._names):06}{self._writer.suffix}"
        (self._writer.output.folder / name).write(self._writer.encode(episode))
        self._names.append(name)

    def close(self) -> Written:
        return Written(self._names)


class Finished(NamedTuple):
    manifest: bytes | Location
    """Its content, or a file in the work folder that holds it."""
    files: Iterable[str]
    """Every other file of the dataset. Whatever else matches the patterns is removed."""
    parts: Mapping[str, str] = {}
    """Folders inside that are datasets of their own, with their manifests. Each gets a `refold.json` too."""


class Format(ABC):
    """A way to store datasets. Define `recognises` and `episodes`, and register the class with `refold.register`.

    >>> class Npz(Format):
    ...     def recognises(self, location):
    ...         return location.name.endswith(".npz")
    ...     def episodes(self, location):
    ...         return [dict(numpy.load(str(location)))]

    `refold.open` and every command then find it. Test it with `refold.testing.check_format`.
    """

    FALLBACK_RANK: ClassVar[int] = 0
    """Above 0 if no file marks it for certain, so that it is tried after the formats of lower ranks."""
    TAKES_RATE: ClassVar[bool] = False
    """It has an option `fps`, which --fps then gives too."""

    @property
    def name(self) -> str:
        """The name under which it is registered."""
        return next((name for name in FORMATS if FORMATS[name] is type(self)), type(self).__name__)

    @abstractmethod
    def recognises(self, location: Location) -> bool:
        """Whether this file or folder is such a dataset. It is asked about others' too, so it must not raise."""

    def episodes(self, location: Location) -> Any:
        """What `refold.from_episodes` takes or, to state the frame rate and the fields too, what it returns.

        Further arguments are the format's options, from `refold.open` and `--read`. Their values are converted to the
        annotated types. A change to any file at or below `location` counts as a change of the dataset.
        """
        raise UsageError(f"the format {self.name} defines neither `episodes` nor `reader`. Define one.")

    def reader(self, location: Location, **options: Any) -> Reader:
        """Override this in place of `episodes` to have columns, shards and files in your own hands."""
        from refold.formats.memory import MemoryReader, from_episodes

        info = None if location.is_folder() else location.info()
        files = {location.name: info} if info else location.files(deep=True, hidden=False, links=True)
        with located(file=location):
            given = self.episodes(location, **self._typed(options))
            reader = (given if isinstance(given, Dataset) else from_episodes(given)).reader
        if not isinstance(reader, MemoryReader):
            raise UsageError("`episodes` must return episodes, or the result of `refold.from_episodes`.")
        reader.set_source(self.name, location, files, partial(self.reader, location, **options))
        return reader

    def _typed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        from pydantic import ValidationError

        signature, typed = inspect.signature(self.episodes, eval_str=bool(options)), dict(options)
        try:
            signature.bind(None, **options)
        except TypeError as error:
            known = listing(list(signature.parameters)[1:]) or "none"
            raise UsageError(f"the format {self.name}: {error}. Its options, for --read, are: {known}.") from None
        for name, parameter in signature.parameters.items():
            wanted = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
            if isinstance(options.get(name), str) and wanted not in (type, type(None)):
                try:
                    typed[name] = _converted(options[name], wanted)
                except ValidationError as error:
                    raise UsageError(f"the option {name} is {options[name]!r}. {error.errors()[0]['msg']}.") from None
        return typed

    def side_files(self, reader: Reader) -> Sequence[str]:
        """The dataset's files that no field holds. A conversion names them as left out."""
        return ()

    def writer(self) -> type[Writer]:
        """The subclass of `refold.Writer` that writes it, if it can be written."""
        raise UsageError(f"the format {self.name} can be read but not written. Choose another with --to.")


def _converted(text: str, wanted: Any) -> Any:
    """The text as a value of that type. A list has commas between its items."""
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(wanted)
    try:
        return adapter.validate_python(text)
    except ValidationError as error:
        if not any(each["type"] in ("list_type", "tuple_type", "set_type", "sequence_str") for each in error.errors()):
            raise
    items = text.removeprefix("[").removesuffix("]").split(",")
    return adapter.validate_python([item.strip() for item in items if item.strip()])


FORMATS: Registry[type[Format]] = Registry("format", ["refold.formats", "refold.linking.formats"])


def refuse_options(what: str, options: Mapping[str, Any]) -> None:
    if options:
        raise UsageError(f"{what} has no options, but got {listing(options)}.")
