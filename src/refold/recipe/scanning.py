"""One scan of the data that a recipe is fitted to, in the dataset's order whatever the engine and its workers."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from refold.data.dataset import Dataset, Progress
from refold.data.episode import Episode
from refold.data.splits import Span
from refold.data.values import box, is_boxed, resolve
from refold.engines.base import Engine, Worker
from refold.engines.tasks import index_huge_files, plan_tasks
from refold.engines.threads import Threads
from refold.errors import DataError, located
from refold.utils.prefetch import prefetch_map

T = TypeVar("T")

_REPLY_BYTES = 32 << 20


class _Scanned(NamedTuple):
    episodes: int
    results: Iterable[Any] | None
    """None if they are bad, and left out."""


@dataclass
class Scanner:
    dataset: Dataset
    engine: Engine = field(default_factory=lambda: Threads(None))
    skip_bad: bool = False
    progress: Progress | None = None
    episodes: int = 0
    """How many gave anything in the latest scan."""
    skipped: int = 0

    @property
    def spans(self) -> list[Span]:
        return [span for span in self.dataset.spans if span.split == "train"] or list(self.dataset.spans)

    def run(self, read: Callable[[Episode], Iterator[T]], as_rows: bool) -> Iterator[T]:
        """All that `read` yields for each episode. For a cluster, `read` must pickle."""
        self.episodes = self.skipped = done = 0
        total = sum(span.episodes for span in self.spans)
        work = _Scan(self.dataset, read, as_rows, self.skip_bad)
        for scanned in self._on_cluster(work) if self.engine.is_distributed else self._on_threads(work):
            for count, results in scanned:
                self.skipped += results is None
                for number, result in enumerate(results or ()):
                    self.episodes += count * (number == 0)
                    yield result
                done += count
            if self.progress:
                self.progress(done, total)

    def _on_threads(self, work: _Scan[T]) -> Iterator[list[_Scanned]]:
        # Numbers take so little decoding that more threads pay only where they wait for storage.
        threads = self.engine.workers or (self.dataset.reader.useful_threads if work.is_remote else 1)
        blocks = (block for span in self.spans for block in self.dataset.blocks(span, work.as_rows))
        return prefetch_map(work.start, blocks, threads if threads > 1 else 0)

    def _on_cluster(self, work: _Scan[T]) -> Iterator[list[_Scanned]]:
        splits = {span.split for span in self.spans}
        tasks = [task for task in plan_tasks(self.dataset) if task.span.split in splits]
        index_huge_files(self.dataset, tasks)
        for packed, rest in self.engine.in_order(work, _Scan.pack, (task.span for task in tasks)):
            yield from map(pickle.loads, packed)
            while rest:
                ((packed, rest),) = self.engine.in_order(work, _Scan.pack, [rest])
                yield from map(pickle.loads, packed)


@dataclass
class _Scan(Generic[T]):
    dataset: Dataset
    read: Callable[[Episode], Iterator[T]]
    as_rows: bool
    skip_bad: bool

    @property
    def is_remote(self) -> bool:
        return self.dataset.reader.is_remote

    def start(self, block: Span, source: Episode | None = None) -> list[_Scanned]:
        """Only the start of each episode is read here, so that reading ahead takes little memory."""
        attempts = self.dataset.attempt(block, self._begin, self.skip_bad, source)
        return [_Scanned(span.episodes, None if isinstance(made, DataError) else made) for span, made in attempts]

    def _begin(self, block: Span, source: Episode) -> Iterator[T]:
        rest = self._located(source)
        first = list(islice(rest, 2))
        if self.skip_bad and len(first) == 2:
            deque(rest, maxlen=0)  # Nothing of an episode may count before all of it is known to be good.
            return self._located(source)
        return chain(first, rest)

    def _located(self, source: Episode) -> Iterator[T]:
        with located(**source.place):
            yield from self.read(source)

    def pack(self, span: Span, worker: Worker) -> tuple[list[bytes], Span | None]:
        """Each block's scanned, pickled at once so that they keep no record alive, and what there was no room for."""
        packed: list[bytes] = []
        size = 0
        for block, source in self.dataset.fetch(self.dataset.blocks(span, self.as_rows)):
            if size > _REPLY_BYTES:
                return packed, span._replace(start=block.start)
            scanned = self.start(block, source)
            plain = [_Scanned(count, results and list(map(_plain, results))) for count, results in scanned]
            packed.append(pickle.dumps(plain, pickle.HIGHEST_PROTOCOL))
            size += len(packed[-1])
        return packed, None


def _plain(result: Any) -> Any:
    """With its lazy cells worked out, since they refer to files and decoders."""
    if isinstance(result, Mapping):
        return {key: _plain(values) for key, values in result.items()}
    if isinstance(result, np.ndarray) and is_boxed(result):
        return box(map(resolve, result.flat), result.shape)
    return result
