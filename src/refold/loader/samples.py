"""A loader's samples by index. It needs no framework, since a map-style dataset is only a length and an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refold.loader.batch import Batch
from refold.loader.feed import Feed
from refold.loader.order import SampleIndices


class Samples:
    """Every frame of every source, in order. Random steps are seeded by the index and by `set_epoch`.

    `samples[i]` is one sample, and `samples[[i, j, k]]` is a collated batch.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._epoch = 0
        self._starts = np.cumsum([0, *map(len, feed.sources)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __getitem__(self, index: int | Sequence[int]) -> dict[str, Any]:
        indices = np.array(index, np.int64, ndmin=1)
        if not len(indices) or indices.min() < -len(self) or indices.max() >= len(self):
            raise IndexError(f"no sample {index} among {len(self)}")
        indices %= len(self)
        source = self._starts.searchsorted(indices, side="right") - 1
        samples = SampleIndices(source, indices - self._starts[source], np.full_like(indices, self._epoch))
        feed = self._feed
        batch = Batch(feed.schema, len(indices))
        for piece in feed.pieces(samples):
            feed.fill([batch], len(indices), samples, piece)
        collated = feed.finish(batch, samples, np.arange(len(indices)))
        return collated if np.ndim(index) else {key: values[0] for key, values in collated.items()}
