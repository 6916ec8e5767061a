"""Cut a dataset into tasks. The cuts depend on the source alone, never on the number of workers."""

from __future__ import annotations

import hashlib
import math
from collections import Counter

from refold.data.dataset import Dataset
from refold.data.fingerprint import fingerprint
from refold.data.splits import Span
from refold.formats.base import Task

# Large enough to make sensible output files, small enough that little is redone after a crash.
TASK_BYTES = 128 << 20
_SAMPLED_FILES = 64
_SAMPLED_BYTES = 4096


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
            tasks.append(Task(len(tasks), span, shard.files, round((span.stop - span.start) * episode_bytes)))
    return tasks


def source_fingerprint(dataset: Dataset) -> str:
    """Tells datasets apart wherever they lie, by the sizes of all files and both ends of some."""
    files = dataset.reader.files
    digest = hashlib.sha256()
    for name in list(files)[:: max(1, len(files) // _SAMPLED_FILES)]:
        for start in (0, max(0, files[name].size - _SAMPLED_BYTES)):
            digest.update(dataset.reader.locate(name).read(start, _SAMPLED_BYTES))
    return fingerprint([{name: info.size for name, info in files.items()}, digest.hexdigest()])
