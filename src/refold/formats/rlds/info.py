"""`dataset_info.json`: the name, the splits and their shards."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from refold.data.dataset import Shard
from refold.errors import MetadataError
from refold.formats.rlds.tree import camel_case

DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# What stays true after a rewrite, and is known to old TFDS as well. Any other key can be fatal there.
CARRIED_OVER = (
    "name", "version", "citation", "configDescription", "configName", "configTags", "dataSourceAccesses",
    "description", "disableShuffling", "downloadChecksums", "downloadSize", "location", "moduleName",
    "redistributionInfo", "releaseNotes", "supervisedKeys",
)  # fmt: skip


def shard_name(template: str, name: str, split: str, file_format: str, index: int, count: int) -> str:
    digits = max(5, len(str(count)))
    parts = {
        "DATASET": name,
        "SPLIT": split,
        "FILEFORMAT": file_format,
        "SHARD_INDEX": f"{index:0{digits}}",
        "NUM_SHARDS": f"{count:0{digits}}",
        "SHARD_X_OF_Y": f"{index:0{digits}}-of-{count:0{digits}}",
    }
    # Not str.format, which would let a template reach into Python objects.
    return re.sub(r"\{(\w+)\}", lambda match: parts.get(match[1], match[0]), template)


def shard_names(name: str, splits: Sequence[str]) -> list[str]:
    """For new shards, given the split of each."""
    counts, numbers = Counter(splits), defaultdict[str, Iterator[int]](itertools.count)
    return [shard_name(DEFAULT_TEMPLATE, name, s, "tfrecord", next(numbers[s]), counts[s]) for s in splits]


def shards_of(info: Mapping[str, Any]) -> dict[str, list[Shard]]:
    file_format = info.get("fileFormat") or "tfrecord"
    shards = {}
    for split in map(camel_case, info.get("splits", [])):
        name, template = str(split["name"]), split.get("filepathTemplate") or DEFAULT_TEMPLATE
        lengths = [int(length) for length in split.get("shardLengths", [])]
        if name in shards or min(lengths, default=0) < 0 or (not lengths and int(split.get("numBytes", 0))):
            raise MetadataError(f"the split {name!r} is listed twice, or has no valid `shardLengths`. Fix the file.")
        shards[name] = [
            Shard(length, (shard_name(template, info["name"], name, file_format, index, len(lengths)),))
            for index, length in enumerate(lengths)
        ]
    if not shards:
        raise MetadataError("it lists no splits, so the dataset was never built. Build or download it again.")
    return shards


def split_entry(name: str, lengths: Sequence[int], payload_bytes: int) -> dict[str, Any]:
    return {
        "filepathTemplate": DEFAULT_TEMPLATE,
        "name": name,
        "numBytes": str(payload_bytes),
        "shardLengths": [str(length) for length in lengths],
    }
