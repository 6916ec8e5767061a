"""Cut a dataset into tasks. The cuts depend on the source alone, never on the number of workers."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from refold.data.dataset import Dataset, Reader
from refold.data.splits import Span
from refold.errors import DataError
from refold.storage import FileInfo
from refold.utils.fingerprint import fingerprint

# Large enough to make sensible output files, small enough that little is redone after a crash.
TASK_BYTES = 128 << 20
_MOST_TASKS_UNINDEXED = 16
_SAMPLED_FILES = 64
_SAMPLED_BYTES = 4096
_EPISODE_BYTES = 256 << 10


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
    return _of_files(dataset.reader, dataset.reader.files, _SAMPLED_BYTES)


def episodes_fingerprint(reader: Reader) -> str:
    """The same for only the episodes, so that a corrected card or task does not count. Edits are saved with it."""
    names = sorted({name for shards in reader.shards.values() for shard in shards for name in shard.files})
    files = {name: reader.files[name] for name in names if name in reader.files}
    splits, lengths = Dataset(reader).splits, list[int]()
    for split in (split for split, count in splits.items() if count):
        with suppress(DataError):  # A reader's options may give the same files other frames.
            lengths += reader.lengths(Span(split, 0, 1))
    return fingerprint([_of_files(reader, files, _EPISODE_BYTES), splits, list(map(int, lengths))])


def _of_files(reader: Reader, files: Mapping[str, FileInfo], length: int) -> str:
    sampled, digest = list(files)[:: max(1, len(files) // _SAMPLED_FILES)], hashlib.sha256()
    ends = [(name, start) for name in sampled for start in (0, max(0, files[name].size - length))]

    def sample(end: tuple[str, int]) -> bytes:
        file = reader.locate(end[0])
        return str(file).encode() if file.is_pinned else file.read(end[1], length)

    for data in reader.folder.each(sample, ends):
        digest.update(data)
    return fingerprint([{name: info.size for name, info in files.items()}, digest.hexdigest()])
