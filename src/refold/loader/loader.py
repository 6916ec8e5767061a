"""The loader: batches in an order that depends on the seed alone, read ahead by threads."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from refold.data.dataset import Dataset
from refold.errors import UsageError, listing, warn
from refold.loader.batch import Batch
from refold.loader.feed import Feed
from refold.loader.identity import Cache
from refold.loader.order import Order, SampleIndices, Shuffle
from refold.loader.pictures import fill_cache
from refold.loader.samples import Samples
from refold.recipe.mixture import Mixture
from refold.recipe.recipe import Recipe
from refold.recipe.sources import sources_of
from refold.storage import PathLike
from refold.utils.threads import ThreadPool, keep_freed_memory

STATE_VERSION = 1
_PIECES_AHEAD_PER_WORKER = 4
# For small samples, whose bookkeeping outweighs their bytes.
_MOST_SAMPLES_A_ROUND = 1 << 15
_MOST_BATCHES_A_ROUND = 1 << 11
_SAMPLES_ORDERED_AT_ONCE = 1 << 14


class _Round(NamedTuple):
    """Batches that are filled together."""

    batches: deque[Batch]
    indices: SampleIndices
    futures: Sequence[Future[None]]


class Loader:
    """One epoch for each iteration, one sample for each frame, as dicts of numpy arrays and lists of strings.

    `shuffle` is True (a full permutation), False, or "block": runs of 16 neighbouring frames, which share their
    decoding, mixed in a buffer of `buffer_bytes`. Each of `world_size` ranks gets as many samples as the others.
    `workers` are threads, by default one for each core and more for a bucket, and never change what is yielded.
    Without `training`, random steps are in evaluation mode.

    With `cache`, True or a folder, each picture is decoded once and kept on disk as it is before the first random
    step, up to `cache_bytes`, by default half of the free space. The batches are the same with it and without.
    """

    def __init__(
        self,
        dataset: Dataset | Mixture,
        recipe: Recipe | None = None,
        batch_size: int = 1,
        seed: int = 0,
        workers: int | None = None,
        *,
        shuffle: Shuffle = True,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        training: bool = True,
        buffer_bytes: int = 512 << 20,
        cache: bool | PathLike = False,
        cache_bytes: int | None = None,
    ) -> None:
        if shuffle not in (True, False, "block"):
            raise UsageError(f"`shuffle` is {shuffle!r}. Choose True, False or 'block'.")
        least = {"batch_size": (batch_size, 1), "seed": (seed, 0), "workers": (workers or 0, 0), "rank": (rank, 0)}
        least |= {
            "world_size": (world_size, rank + 1),
            "buffer_bytes": (buffer_bytes, 1),
            "cache_bytes": (cache_bytes or 0, 0),
        }
        for name, (value, low) in least.items():
            if not isinstance(value, int | np.integer) or value < low:
                raise UsageError(f"`{name}` is {value!r}. Choose a whole number of {low} or more.")
        if "://" in str(cache) or (cache_bytes is not None and not cache):
            raise UsageError("`cache_bytes` goes with `cache`, which is True or a folder on this machine.")
        shared = Cache.of(cache)
        self._feed = Feed(dataset, recipe or Recipe(), int(seed), training, shared)
        self._positional = (dataset, self._feed.recipe, batch_size, seed, workers)
        self._named: dict[str, Any] = {
            "shuffle": shuffle,
            "drop_last": drop_last,
            "rank": rank,
            "world_size": world_size,
        }
        self._named |= {
            "training": training,
            "buffer_bytes": buffer_bytes,
            "cache": shared or False,
            "cache_bytes": cache_bytes,
        }
        keep_freed_memory()
        self._batch_size = int(batch_size)
        sizes = [len(source) for source in self._feed.sources]
        sources = sources_of(dataset)
        useful = max(source.dataset.reader.useful_threads for source in sources.values())
        self._workers = useful if workers is None else workers
        weights = [source.weight for source in sources.values()]
        total = int(getattr(dataset, "draws", None) or sum(sizes))
        if starved := [name for name, source in sources.items() if source.weight * total < sum(weights)]:
            raise UsageError(
                f"{listing(starved)} would get no sample in an epoch. Raise its weight, or `samples_per_epoch`."
            )
        # Not a lone dataset's name, which may change when it is moved.
        names = list(sources) if isinstance(dataset, Mixture) else []
        self._data = " ".join([*names, *(split for source in sources.values() for split in source.dataset.splits)])
        # Half of the buffer is being filled while the other half is handed out.
        batch_bytes = batch_size * sum(field.nominal_bytes for field in self._feed.schema.values())
        fitting = min(
            buffer_bytes // 2 // max(1, batch_bytes), _MOST_SAMPLES_A_ROUND // batch_size, _MOST_BATCHES_A_ROUND
        )
        self._batches_per_round = max(1, int(fitting)) if shuffle == "block" else 1
        round_size = int(self._batches_per_round * batch_size)
        self._order = Order(sizes, weights, total, shuffle, int(seed), int(rank), int(world_size), round_size)
        self._length = (self._order.per_rank + (0 if drop_last else self._batch_size - 1)) // self._batch_size
        if not self._length:
            raise UsageError(f"{total} samples make no batch for each rank. Lower `batch_size` or `world_size`.")
        self._epoch = self._yielded = 0
        self._is_under_way = False
        if cached := [column for source in self._feed.sources for column in source.cached]:
            fill_cache(cached, cache_bytes, self._workers)
        elif cache and any(field.is_picture for field in self._feed.schema.values()):
            warn("no picture is cached, since their sizes vary. Put a `resize` before the first random step.")
        self._feed.close()

    @property
    def recipe(self) -> Recipe:
        """The recipe with all that a robot needs. Save it beside the checkpoint."""
        return self._feed.recipe

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._positional, self._named, self.state_dict())

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch: from its start, unless a state has just been loaded within it."""
        if epoch != self._epoch or self._is_under_way:
            self._epoch, self._yielded, self._is_under_way = int(epoch), 0, False

    def state_dict(self) -> dict[str, Any]:
        """Small JSON. It is the same on every rank, and holds for any number of workers."""
        return {"version": STATE_VERSION, "epoch": self._epoch, "batches": self._yielded, "order": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the epoch that `state` was taken in."""
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            raise UsageError("this is not a loader's state, or it needs a newer refold.")
        for name, value in self._settings().items():
            if (saved := state.get("order", {}).get(name)) != value:
                raise UsageError(
                    f"the state was saved with {name} {saved!r}, and this loader has {value!r}, so its batches are "
                    "others. Use the same, or start at an epoch with `set_epoch`."
                )
        epoch, yielded = state.get("epoch"), state.get("batches")
        if not (isinstance(epoch, int) and isinstance(yielded, int) and epoch >= 0 and 0 <= yielded <= self._length):
            raise UsageError("the state's position is damaged. Start at an epoch with `set_epoch`.")
        self._epoch, self._yielded, self._is_under_way = epoch, yielded, False

    def _settings(self) -> dict[str, Any]:
        order = self._order
        settings = {"seed": order.seed, "shuffle": order.shuffle, "batch_size": self._batch_size}
        settings |= {"world_size": order.world_size, "batches_per_buffer": self._batches_per_round}
        return {
            **settings,
            "frames": list(order.sizes),
            "weights": list(order.weights),
            "draws": order.total,
            "data": self._data,
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Nothing moves until the first batch is asked for: frameworks call `iter` just to see that it works.
        if self._is_under_way:  # An epoch that was left early is over, too.
            self.set_epoch(self._epoch + 1)
        self._is_under_way = True
        epoch, first = self._epoch, self._yielded
        with contextlib.closing(self._batches(epoch, range(first, self._length))) as batches:
            for number, batch in enumerate(batches, first + 1):
                self._epoch, self._yielded = epoch, number
                yield batch
        self.set_epoch(epoch + 1)

    def _batches(self, epoch: int, numbers: Sequence[int]) -> Generator[dict[str, Any], None, None]:
        """These batches of an epoch, in ascending order. It leaves the loader's position alone."""
        pool = ThreadPool(max(1, self._workers))
        ahead: deque[_Round] = deque()
        try:
            for indices in self._rounds(epoch, numbers):
                ahead.append(self._start(pool, indices))
                # The first is handed out only once those behind it can keep every worker busy.
                while sum(len(later.futures) for later in list(ahead)[1:]) >= self._pieces_ahead():
                    yield from self._hand_out(ahead.popleft())
            while ahead:
                yield from self._hand_out(ahead.popleft())
        finally:
            pool.shutdown(cancel_futures=True)
            self._feed.close()

    def _pieces_ahead(self) -> int:
        return 1 if self._batches_per_round > 1 else max(1, self._workers * _PIECES_AHEAD_PER_WORKER)

    def _rounds(self, epoch: int, numbers: Sequence[int]) -> Iterator[SampleIndices]:
        """The samples of the batches that are filled together."""
        size, is_block = self._batch_size, self._order.shuffle == "block"
        # A call costs about the same for one batch as for many.
        together = self._batches_per_round if is_block else max(1, _SAMPLES_ORDERED_AT_ONCE // size)
        for _, own in groupby(numbers, lambda number: number // together):
            positions = (np.fromiter(own, np.int64)[:, None] * size + np.arange(size)).ravel()
            indices = self._order.at(positions[positions < self._order.per_rank], epoch)
            step = len(positions) if is_block else size
            for start in range(0, len(positions), step):
                yield SampleIndices(*(part[start : start + step] for part in indices))

    def _start(self, pool: ThreadPool, indices: SampleIndices) -> _Round:
        size, count = self._batch_size, len(indices.frame)
        batches = [Batch(self._feed.schema, min(size, count - start)) for start in range(0, count, size)]
        futures = [pool.submit(self._feed.fill, batches, size, indices, piece) for piece in self._feed.pieces(indices)]
        return _Round(deque(batches), indices, futures)

    def _hand_out(self, round_: _Round) -> Iterator[dict[str, Any]]:
        for future in round_.futures:
            future.result()
        positions = np.arange(len(round_.indices.frame))
        for start in positions[:: self._batch_size]:
            yield self._feed.finish(
                round_.batches.popleft(), round_.indices, positions[start : start + self._batch_size]
            )

    def samples(self) -> Samples:
        """The same samples as a map-style dataset, for PyTorch's DataLoader or any sampler of your own."""
        return Samples(self._feed)

    def torch_iterable(self) -> Any:
        """The same batches as an IterableDataset, for `DataLoader(it, batch_size=None, num_workers=N)`."""
        from refold.loader.torch import Batches

        return Batches(self)


def _rebuilt(positional: Sequence[Any], named: Mapping[str, Any], state: Mapping[str, Any]) -> Loader:
    loader = Loader(*positional, **named)
    loader.load_state_dict(state)
    return loader
