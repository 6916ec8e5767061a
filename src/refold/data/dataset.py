"""A dataset: splits of episodes in some format, opened lazily."""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from refold.data.conventions import Conventions
from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.splits import Span, parse_splits
from refold.errors import DataError, MetadataError, listing, located
from refold.storage import FileInfo, Location
from refold.utils.prefetch import prefetch_map
from refold.utils.threads import usable_cores

R = TypeVar("R")
Progress = Callable[[int, int], None]
"""Told how many episodes of how many are done."""

_BLOCK_VALUES = 1 << 20
_WAITING_THREADS = 16


class Shard(NamedTuple):
    """Consecutive episodes that are stored together."""

    episodes: int
    files: tuple[str, ...]
    """The files that hold them, relative to the reader's folder."""


class Listing(NamedTuple):
    """An episode's length, and its different instructions."""

    frames: int
    tasks: Sequence[str]


class LeftOut(NamedTuple):
    """Something in the source that its reader gives in no episode."""

    what: str
    """Names its place, and why."""
    episodes: int = 0
    frames: int = 0


class Conflict(NamedTuple):
    """Why merged sources cannot share a field."""

    reason: str
    is_of_size: bool = False
    """Bringing the pictures to one size settles it."""


class Reader(ABC):
    """An opened dataset, for a format that needs more control than `Format.episodes` gives.

    A subclass sets `name`, `location`, `folder`, `schema`, `shards` and `files`, and defines `episode`, which threads
    may call at once. It must pickle, best as the path and options that open it again.
    """

    format: str
    """The name under which the format is registered."""
    name: str
    location: Location
    """What `refold.open` was pointed to."""
    folder: Location
    """Where the dataset turned out to be."""
    schema: Schema
    shards: Mapping[str, Sequence[Shard]]
    """By split."""
    files: Mapping[str, FileInfo]
    """Every file of the dataset that exists, metadata included, relative to `folder`."""
    native: Mapping[str, Any] = {}
    """What the format says about the dataset as a whole, as JSON under the format's name."""
    options: Mapping[str, Any] = {}
    """Those that it was opened with."""
    conflicts: Mapping[str, Conflict] = {}
    conventions = Conventions()
    tasks: Sequence[str] = ()
    """The texts of the instruction, where the format lists them apart from the frames."""
    left_out: Sequence[LeftOut] = ()
    """What it found when it was opened, and warned of."""

    history: Sequence[Mapping[str, Any]] = ()
    """What its frames have been through, if it applies steps itself, as a link does."""

    has_roles = False
    """Its schema states every role, so none is guessed from keys."""
    can_seek = True
    """False if an episode from `seek` holds all its data in memory."""
    has_rows = False
    """Every episode is one frame, and `rows` gives many at once."""

    @abstractmethod
    def episode(self, split: str, index: int) -> Episode:
        """The episode, whose `place` has its `split` and, as `episode`, its index."""

    def rows(self, split: str, start: int, stop: int) -> Episode:
        """Consecutive episodes as the frames of one, for work that does not care where an episode ends."""
        raise NotImplementedError

    def lengths(self, span: Span) -> Sequence[int]:
        """The number of frames in each episode. A format that records them need not open the episodes."""
        return [1 if self.has_rows else len(self.episode(span.split, index)) for index in range(span.start, span.stop)]

    def stated_length(self, split: str, index: int) -> int:
        """The frames that the metadata gives an episode, for counting one that does not open. 0 if it gives none."""
        return int(self.has_rows)

    def episode_values(self, split: str, index: int, keys: Sequence[str]) -> list[Any]:
        """Of these episode-level keys. A format that knows them need not open the episode."""
        episode = self.seek(split, index)
        return [episode[key] for key in keys]

    @property
    def details(self) -> Mapping[str, Sequence[Sequence[str]]]:
        """Further tables for `refold inspect` to print, by heading."""
        return {}

    def listings(self, split: str) -> Sequence[Listing] | None:
        """What the metadata says of each episode, in a format that records it. No episode is read."""
        return None

    @property
    def written_as(self) -> str:
        """The format of a rewrite that names none."""
        return self.format

    @property
    def sources(self) -> Sequence[Reader]:
        """The stored datasets that it reads."""
        return (self,)

    @property
    def selection(self) -> Any:
        """JSON that says which episodes it takes of `sources`, if it is made of others."""
        return None

    def locate(self, name: str) -> Location:
        """Where one of `files` is."""
        return self.folder / name

    def files_of(self, span: Span, shard: Shard) -> Iterator[tuple[str, int | None]]:
        """The files that these episodes of a shard need, each with the episode if it is needed for that one."""
        return ((name, None) for name in shard.files)

    @property
    def is_remote(self) -> bool:
        return any(source.folder.is_remote for source in self.sources)

    @property
    def is_stored(self) -> bool:
        """All of it lies in files, which show any change. Otherwise nothing is resumed or reused."""
        return all(source.files for source in self.sources)

    @property
    def useful_threads(self) -> int:
        """One for each core, and from a bucket more, so that some compute while the others wait."""
        return usable_cores() + (_WAITING_THREADS if self.is_remote else 0)

    def index_files(self, files: Collection[str]) -> None:  # noqa: B027
        """Find the episodes within these files now, so that copies of this reader on other machines need not."""

    def close(self) -> None:  # noqa: B027
        """Let go of decoders and caches. It can still be read afterwards."""

    def seek(self, split: str, index: int) -> Episode:
        """The episode, for reading a few of its frames. It may rely on an index that `lengths` made."""
        return self.episode(split, index)


class Dataset:
    """Episodes by position: `len(dataset)`, `dataset[i]`, and iteration. Get one from `refold.open`."""

    def __init__(
        self,
        reader: Reader,
        split: str | None = None,
        schema: Schema | None = None,
        history: Sequence[Mapping[str, Any]] = (),
        remembered: Mapping[str, Any] | None = None,
    ) -> None:
        self.reader = reader
        self.schema = reader.schema if schema is None else schema
        if schema is None and not reader.has_roles:
            self.schema = self.schema.with_guessed_roles()
        self.history = tuple(history)
        """The rewrites that made this dataset, oldest first, as `refold.json` records them."""
        self.native = {**(remembered or {}), **reader.native}
        """The reader's, and that of the format that the dataset was converted from."""
        lengths = {name: [shard.episodes for shard in shards] for name, shards in reader.shards.items()}
        whole = [Span(name, 0, sum(counts)) for name, counts in lengths.items()]
        self.spans = whole if split is None else parse_splits(split, lengths)

    @property
    def splits(self) -> dict[str, int]:
        """The number of episodes in each split."""
        counts: dict[str, int] = {}
        for span in self.spans:
            counts[span.split] = counts.get(span.split, 0) + span.episodes
        return counts

    @property
    def selection(self) -> Any:
        """JSON that tells apart the datasets that read the same files with the same options."""
        return [self.spans, self.schema.to_dict(), self.schema.fps, self.reader.selection]

    def __len__(self) -> int:
        return sum(span.episodes for span in self.spans)

    def __getitem__(self, index: int) -> Episode:
        position = operator.index(index)
        if position < 0:
            position += len(self)
        for span in self.spans:
            if 0 <= position < span.episodes:
                return self.episode(span.split, span.start + position)
            position -= span.episodes
        raise IndexError(f"no episode {index} in a dataset of {len(self)} episodes")

    def __iter__(self) -> Iterator[Episode]:
        for span in self.spans:
            for index in range(span.start, span.stop):
                yield self.episode(span.split, index)

    def __repr__(self) -> str:
        splits = ", ".join(f"{name}: {count}" for name, count in self.splits.items())
        return f"<Dataset {self.reader.name!r} ({self.reader.format}), episodes in {splits}>"

    def _repr_html_(self) -> str:
        from refold.viewer.notebook import dataset_html

        return dataset_html(self)

    def episode(self, split: str, index: int) -> Episode:
        """The episode at a position in the whole of one split."""
        episode = self.reader.episode(split, index)
        return episode.with_columns(episode.columns, self.schema)

    def blocks(self, span: Span, as_rows: bool) -> Iterator[Span]:
        """`span` in the parts to give to `block`: single episodes, or many rows if the caller takes them."""
        width = sum(field.nominal_bytes for field in self.schema.values()) // 8
        step = max(1, _BLOCK_VALUES // max(1, width)) if as_rows and self.reader.has_rows else 1
        return (Span(span.split, start, min(start + step, span.stop)) for start in range(span.start, span.stop, step))

    def block(self, span: Span) -> Episode:
        if span.episodes == 1:
            return self.episode(span.split, span.start)
        rows = self.reader.rows(*span)
        return Episode(self.schema, rows.columns, len(rows), {**rows.place, "rows": (span.start, span.stop - 1)})

    def fetch(self, blocks: Iterable[Span]) -> Iterator[tuple[Span, Episode | None]]:
        """From a bucket, each block is read while the caller works on the one before. Otherwise it is None."""

        def fetched(block: Span) -> tuple[Span, Episode | None]:
            with suppress(DataError):  # `attempt` meets it again, and deals with it.
                return block, self.block(block)
            return block, None

        return prefetch_map(fetched, blocks, 1) if self.reader.is_remote else ((block, None) for block in blocks)

    def attempt(
        self, block: Span, use: Callable[[Span, Episode], R], skip_bad: bool, fetched: Episode | None = None
    ) -> list[tuple[Span, R | DataError]]:
        """What `use` makes of a block. One that fails is halved until the bad episode is found, to raise or to skip."""

        def outcome(span: Span) -> R | DataError:
            try:
                source = fetched if fetched is not None and span == block else self.block(span)
                with located(**source.place):
                    return use(span, source)
            except DataError as error:
                if isinstance(error, MetadataError) or (span.episodes == 1 and not skip_bad):
                    raise
                return error

        return list(block.bisect(outcome, lambda result: isinstance(result, DataError)))

    def at_rate(self, fps: float) -> Dataset:
        """The same episodes, known to have been recorded at this frame rate."""
        dataset = copy.copy(self)
        dataset.schema = Schema(self.schema.values(), fps)
        return dataset

    def check_files(self) -> None:
        """Raise if a file that holds chosen episodes does not exist."""
        missing: dict[str, tuple[str, int | None]] = {}
        for span, shard in self.sharded_spans():
            for name, episode in self.reader.files_of(span, shard):
                if name not in self.reader.files:
                    missing.setdefault(name, (span.split, episode))
        if missing:
            split, episode = next(iter(missing.values()))
            place: dict[str, Any] = {} if episode is None else {"split": split, "episode": episode}
            raise DataError(
                f"missing from the dataset: {listing(missing, 5)}. Restore it, "
                "or keep the episodes that are there with --skip-bad or --split.",
                file=self.reader.folder,
                **place,
            )

    def sharded_spans(self) -> Iterator[tuple[Span, Shard]]:
        """The chosen episodes in order, cut wherever a shard ends."""
        for span in self.spans:
            shards = self.reader.shards[span.split]
            for shard, end in zip(shards, accumulate(shard.episodes for shard in shards), strict=True):
                start, stop = max(span.start, end - shard.episodes), min(span.stop, end)
                if start < stop:
                    yield Span(span.split, start, stop), shard
