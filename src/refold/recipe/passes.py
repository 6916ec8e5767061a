"""One pass over the data that a recipe is fitted to, in the dataset's order whatever the number of workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.errors import DataError, MetadataError, located
from refold.data.splits import Span

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Passes:
    dataset: Dataset
    workers: int = 1
    skip_bad: bool = False
    progress: Callable[[int, int], None] | None = None
    """Told how many episodes of how many the current pass has read."""
    episodes: int = 0
    """How many gave anything in the latest pass."""
    skipped: int = 0

    @property
    def spans(self) -> list[Span]:
        return [span for span in self.dataset.spans if span.split == "train"] or list(self.dataset.spans)

    def run(self, read: Callable[[Episode], Iterator[T]], as_rows: bool) -> Iterator[T]:
        """All that `read` yields for each episode. Only the start of each is read ahead."""
        self.episodes = self.skipped = done = 0
        total = sum(span.stop - span.start for span in self.spans)
        blocks = (block for span in self.spans for block in self.dataset.blocks(span, as_rows))
        for pieces in _in_order(partial(self._start, read), blocks, self.workers):
            for count, results in pieces:
                self.skipped += results is None
                for number, result in enumerate(results or ()):
                    self.episodes += count * (number == 0)
                    yield result
                done += count
            if self.progress:
                self.progress(done, total)

    def _start(self, read: Callable[[Episode], Iterator[T]], block: Span) -> list[tuple[int, Iterator[T] | None]]:
        def results() -> Iterator[T]:
            source = self.dataset.block(block)
            with located(**source.place):
                yield from read(source)

        try:
            rest = results()
            first = list(islice(rest, 2))
            if self.skip_bad and len(first) == 2:
                deque(rest, maxlen=0)  # Nothing of an episode may count before all of it is known to be good.
                first, rest = [], results()
            return [(block.stop - block.start, chain(first, rest))]
        except MetadataError:
            raise
        except DataError:
            if block.stop - block.start > 1:  # Halving finds the row to name, or to skip.
                middle = (block.start + block.stop) // 2
                return self._start(read, block._replace(stop=middle)) + self._start(read, block._replace(start=middle))
            if not self.skip_bad:
                raise
            return [(1, None)]


def _in_order(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    if workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers, thread_name_prefix="refold") as pool:
        ahead: deque[Future[Any]] = deque()
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
