"""Cut a dataset into tasks. The cuts depend on the source alone, never on the number of workers."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from refold.data.dataset import Dataset
from refold.data.splits import Span
from refold.utils.fingerprint import fingerprint

# Large enough to make sensible output files, small enough that little is redone after a crash.
TASK_BYTES = 128 << 20
_MOST_TASKS_UNINDEXED = 16
_SAMPLED_FILES = 64
_SAMPLED_BYTES = 4096


class Task(NamedTuple):
    """A run of source episodes that is written, and committed, as one."""

    number: int
    span: Span
    files: tuple[str, ...]
    """The source files that it reads."""
    size: int
    """About how many bytes of them."""

    def __str__(self) -> str:
        return str(self.span)


def plan_tasks(dataset: Dataset) -> list[Task]:
    files = dataset.reader.files
    sharers = Counter(name for shards in dataset.reader.shards.values() for shard in shards for name in shard.files)
    tasks: list[Task] = []
    for (split, start, stop), shard in dataset.sharded_spans():
        shard_bytes = sum(files[name].size / sharers[name] for name in shard.files if name in files)
        count, episode_bytes = stop - start, shard_bytes / shard.episodes
        parts = min(count, max(1, math.ceil(count * episode_bytes / TASK_BYTES)))
        for part in range(parts):
            span = Span(split, start + count * part // parts, start + count * (part + 1) // parts)
            tasks.append(Task(len(tasks), span, shard.files, round(span.episodes * episode_bytes)))
    return tasks


def index_huge_files(dataset: Dataset, tasks: Sequence[Task]) -> None:
    """For a cluster, where each worker would otherwise search such a file from its start."""
    sharers = Counter(name for task in tasks for name in task.files)
    dataset.reader.index_files({name for name, count in sharers.items() if count > _MOST_TASKS_UNINDEXED})


def source_fingerprint(dataset: Dataset) -> str:
    """Tells datasets apart wherever they lie, by the sizes of all files and both ends of some."""
    reader, digest = dataset.reader, hashlib.sha256()
    files = reader.files
    sampled = list(files)[:: max(1, len(files) // _SAMPLED_FILES)]
    ends = [(name, start) for name in sampled for start in (0, max(0, files[name].size - _SAMPLED_BYTES))]

    def sample(end: tuple[str, int]) -> bytes:
        file = reader.locate(end[0])
        return str(file).encode() if file.is_pinned else file.read(end[1], _SAMPLED_BYTES)

    for data in reader.folder.each(sample, ends):
        digest.update(data)
    return fingerprint([{name: info.size for name, info in files.items()}, digest.hexdigest()])
