"""Datasets made of other datasets' episodes: several merged, or one split anew. Nothing is copied."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from refold.data.dataset import Dataset, Listing, Reader, Shard
from refold.data.episode import Episode
from refold.data.splits import Span
from refold.formats.reconciling import Reconciled
from refold.storage import Location


class Run(NamedTuple):
    """Episodes of one shard of one part."""

    part: int
    split: str
    indices: Sequence[int]
    shard: Shard


class Combined(Reader):
    def __init__(
        self,
        parts: Sequence[Dataset],
        runs: Mapping[str, Sequence[Run]],
        prefixes: Sequence[str],
        *,
        renumbers: bool = True,
    ) -> None:
        """A part's files are listed under its prefix. With `renumbers`, an episode's place is its position here."""
        first = parts[0].reader
        self.format, self.name, self.location, self.folder = first.format, first.name, first.location, first.folder
        self.native = parts[0].native
        self.can_seek = all(part.reader.can_seek for part in parts)
        self._parts, self._runs, self._prefixes, self._renumbers = parts, runs, prefixes, renumbers
        self._by_prefix = dict(zip(prefixes, parts, strict=True))
        self._fields = Reconciled(parts)
        self.schema = self._fields.schema
        self.conflicts = {
            **{k: v for part in parts for k, v in part.reader.conflicts.items()},
            **self._fields.conflicts,
        }
        self.left_out = [
            each._replace(what=f"in {prefix.rstrip('/')}, {each.what}" if prefix else each.what)
            for prefix, part in zip(prefixes, parts, strict=True)
            for each in part.reader.left_out
        ]
        self.files = {
            prefix + name: info
            for prefix, part in zip(prefixes, parts, strict=True)
            for name, info in part.reader.files.items()
        }
        self.shards = {
            split: [Shard(len(run.indices), tuple(prefixes[run.part] + n for n in run.shard.files)) for run in own]
            for split, own in runs.items()
        }
        self._ends = {split: list(accumulate(len(run.indices) for run in own)) for split, own in runs.items()}

    @property
    def sources(self) -> Sequence[Reader]:
        return [source for part in self._parts for source in part.reader.sources]

    @property
    def selection(self) -> Any:
        runs = {name: [(r.part, r.split, [*map(int, r.indices)]) for r in own] for name, own in self._runs.items()}
        return [[part.selection for part in self._parts], runs]

    @property
    def written_as(self) -> str:
        return self._parts[0].reader.written_as

    def locate(self, name: str) -> Location:
        for prefix in accumulate((f"{folder}/" for folder in name.split("/")[:-1]), initial=""):
            if (part := self._by_prefix.get(prefix)) is not None:
                return part.reader.locate(name.removeprefix(prefix))
        return self.folder / name

    def _find(self, split: str, index: int) -> tuple[Run, int]:
        number = bisect.bisect_right(self._ends[split], index)
        run = self._runs[split][number]
        return run, int(run.indices[index - self._ends[split][number]])

    def episode(self, split: str, index: int) -> Episode:
        return self._get(split, index, lambda reader: reader.episode)

    def seek(self, split: str, index: int) -> Episode:
        return self._get(split, index, lambda reader: reader.seek)

    def _get(self, split: str, index: int, how: Callable[[Reader], Callable[[str, int], Episode]]) -> Episode:
        run, position = self._find(split, index)
        part = self._parts[run.part]
        episode = how(part.reader)(run.split, position)
        episode = episode.with_columns(episode.columns, part.schema)
        place = {**episode.place, "split": split, "episode": index} if self._renumbers else episode.place
        return Episode(self.schema, self._fields.columns(run.part, episode), len(episode), place, episode.native)

    def lengths(self, span: Span) -> Sequence[int]:
        lengths: list[int] = []
        for (part, name), runs in groupby(self._runs[span.split], lambda run: (run.part, run.split)):
            indices = [int(index) for run in runs for index in run.indices]
            first = min(indices, default=0)
            own = self._parts[part].reader.lengths(Span(name, first, max(indices, default=-1) + 1))
            lengths += [own[index - first] for index in indices]
        return lengths[span.start : span.stop]

    def stated_length(self, split: str, index: int) -> int:
        run, position = self._find(split, index)
        return self._parts[run.part].reader.stated_length(run.split, position)

    def listings(self, split: str) -> Sequence[Listing] | None:
        listings: list[Listing] = []
        for (part, name), runs in groupby(self._runs[split], lambda run: (run.part, run.split)):
            if (own := self._parts[part].reader.listings(name)) is None:
                return None
            listings += [own[index] for run in runs for index in run.indices]
        return listings

    def files_of(self, span: Span, shard: Shard) -> Iterator[tuple[str, int | None]]:
        if any(name not in self.files for name in shard.files):
            for index in range(span.start, span.stop):
                run, position = self._find(span.split, index)
                own = self._parts[run.part].reader.files_of(Span(run.split, position, position + 1), run.shard)
                yield from ((self._prefixes[run.part] + name, None if at is None else index) for name, at in own)

    def index_files(self, files: Collection[str]) -> None:
        for prefix, part in zip(self._prefixes, self._parts, strict=True):
            part.reader.index_files({name.removeprefix(prefix) for name in files if name.startswith(prefix)})

    def close(self) -> None:
        for part in self._parts:
            part.reader.close()


def _runs(number: int, part: Dataset) -> Iterator[Run]:
    return (Run(number, span.split, range(span.start, span.stop), shard) for span, shard in part.sharded_spans())


def concatenated(parts: Sequence[Dataset]) -> Combined:
    """Splits of the same name become one."""
    runs: dict[str, list[Run]] = {}
    for number, part in enumerate(parts):
        for run in _runs(number, part):
            runs.setdefault(run.split, []).append(run)
    return Combined(parts, runs, [f"{part.reader.name} ({number + 1})/" for number, part in enumerate(parts)])


def beside_each_other(folder: Location, parts: Mapping[str, Dataset]) -> Combined:
    """Each part is the split that is called as its folder is."""
    runs = {name: list(_runs(number, part)) for number, (name, part) in enumerate(parts.items())}
    reader = Combined(list(parts.values()), runs, [f"{name}/" for name in parts])
    reader.name, reader.location, reader.folder = folder.resolve().name, folder, folder
    reader.files = {**folder.files(), **reader.files}
    return reader


def move_episodes(dataset: Dataset, split: str, moves: Mapping[str, Sequence[int]]) -> Dataset:
    """Give some episodes of one split, by their position among its chosen ones, to the splits named."""
    names = list(dict.fromkeys([*dataset.splits, *moves]))
    targets = np.full(dataset.splits[split], names.index(split))
    for name, positions in moves.items():
        targets[list(positions)] = names.index(name)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for run in _runs(0, dataset):
        if run.split != split:
            runs[run.split].append(run)
            continue
        own, targets = targets[: len(run.indices)], targets[len(run.indices) :]
        for target in np.unique(own).tolist():
            runs[names[target]].append(run._replace(indices=(np.flatnonzero(own == target) + run.indices[0]).tolist()))
    return Dataset(Combined([dataset], runs, [""], renumbers=False), schema=dataset.schema, history=dataset.history)
