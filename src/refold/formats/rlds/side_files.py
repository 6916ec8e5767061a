"""The source's files that are neither records nor TFDS's metadata, and which of them the output gets."""

from __future__ import annotations

from fnmatch import fnmatchcase

from refold.data.dataset import Reader
from refold.errors import listing
from refold.formats.base import Output
from refold.formats.following import copied_unread, is_statistics, may_describe_data
from refold.formats.provenance import PROVENANCE_FILE, TRACE_FILE
from refold.formats.rlds.folders import FEATURES_FILE, INFO_FILE

_REWRITTEN = (
    *(INFO_FILE, FEATURES_FILE, PROVENANCE_FILE, TRACE_FILE, ".*"),
    *("*.tfrecord*", "*.array_record*", "*.riegeli*", "*.labels.txt"),
)


def side_files(reader: Reader) -> list[str]:
    if reader.format != "rlds":
        return []
    shards = {name for shards in reader.shards.values() for shard in shards for name in shard.files}
    others = (name for name in reader.files if name not in shards and not fnmatchcase(name, "*.parquet-*-of-*"))
    return [name for name in others if not any(fnmatchcase(name, pattern) for pattern in _REWRITTEN)]


def choose_side_files(output: Output) -> tuple[list[str], list[str]]:
    """Those of the first source that are copied, and what to say. Cached statistics are only if they stay true."""
    first, *others = output.source.reader.sources
    stale = [name for name in side_files(first) if is_statistics(name) and not output.is_copy]
    copied = [name for name in side_files(first) if name not in stale]
    notes = [f"{name} is left out, since its statistics describe the source." for name in stale]
    notes += copied_unread(output, [*filter(may_describe_data, copied)])
    for other in others:
        same = (
            name for name in copied if name in other.files and first.locate(name).read() == other.locate(name).read()
        )
        if left := sorted({*side_files(other)}.difference(same)):
            notes.append(f"{listing(left)} of {other.name}: left out, since only the first source's files are kept.")
    return copied, notes
