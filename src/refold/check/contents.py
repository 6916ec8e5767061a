"""Count a dataset's frames and tasks quickly: from its metadata, or else by reading a bounded sample."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from refold.check.values import evenly_spaced, leaves, read_all
from refold.data.dataset import Dataset, Listing
from refold.data.splits import Span
from refold.errors import RefoldError

_MOST_EPISODES = 200
_MOST_BYTES = 32 << 20
_LARGEST_EPISODE_BYTES = 128 << 20
_MOST_SHARDS = 8


class Contents(NamedTuple):
    """A count is None if no episode could tell it."""

    frames: int | None
    frames_by_split: dict[str, int | None]
    shortest_episode: int | None
    longest_episode: int | None
    tasks: dict[str, int]
    """How many of the counted episodes have each instruction, the most common first."""
    estimated_from: int | None
    """The number of episodes that were counted, unless all were."""


def count_contents(dataset: Dataset) -> Contents:
    """Of a whole dataset. Damage is no error here: it only leaves fewer episodes to count."""
    if dataset.reader.has_rows and not dataset.schema.with_role("instruction"):
        return Contents(len(dataset), {**dataset.splits}, 1, 1, {}, None)
    counted: list[Listing] = []
    frames: dict[str, int | None] = {}
    for split, episodes in dataset.splits.items():
        listings = (dataset.reader.listings(split) or _read_sample(dataset, split)) if episodes else []
        counted += listings
        total = sum(listing.frames for listing in listings)
        frames[split] = round(total * episodes / len(listings)) if listings else None if episodes else 0
    lengths = [listing.frames for listing in counted]
    return Contents(
        None if None in frames.values() else sum(filter(None, frames.values())),
        frames,
        min(lengths, default=None),
        max(lengths, default=None),
        dict(Counter(task for listing in counted for task in listing.tasks).most_common()),
        len(counted) if len(counted) < len(dataset) else None,
    )


def _read_sample(dataset: Dataset, split: str) -> Sequence[Listing]:
    """The first episodes of a few shards, since finding a later one may take reading all before it."""
    reader, episodes = dataset.reader, dataset.splits[split]
    episode_bytes = sum(info.size for info in reader.files.values()) / len(dataset)
    if episode_bytes > _LARGEST_EPISODE_BYTES:
        return []
    affordable = min(_MOST_EPISODES, _MOST_BYTES / max(1, episode_bytes))
    wanted = max(1, int(affordable * episodes / len(dataset)))
    counts = [shard.episodes for shard in reader.shards[split] if shard.episodes]
    shard_starts = [0, *accumulate(counts)]
    most_shards = 1 if reader.folder.is_pinned else _MOST_SHARDS  # From the Hub, each would be downloaded whole.
    starts = [shard_starts[number] for number in evenly_spaced(len(counts), min(wanted, most_shards))]
    each = episodes if wanted >= episodes else wanted // len(starts)
    spans = [Span(split, a, min(b, a + each)) for a, b in zip(starts, [*starts[1:], episodes], strict=True)]
    return [listing for listings in reader.folder.each(partial(_read, dataset), spans) for listing in listings]


def _read(dataset: Dataset, span: Span) -> list[Listing]:
    listings, instructions = [], dataset.schema.with_role("instruction")
    with suppress(RefoldError, OSError):  # Damage, or failing storage, is likely to spoil those that follow too.
        for index in range(span.start, span.stop):
            episode = dataset.episode(span.split, index)
            texts = (text for field in instructions for text in leaves(read_all(episode, field.key)))
            listings.append(Listing(len(episode), [*dict.fromkeys(texts)]))
    return listings
