"""The names of a LeRobot dataset's files and columns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from refold.errors import MetadataError
from refold.formats.provenance import WORK_FOLDER
from refold.storage import Location

V21 = "lerobot-v2.1"

INFO_FILE = "meta/info.json"
STATS_FILE = "meta/stats.json"
MODALITY_FILE = "meta/modality.json"
TASKS_TABLE = "meta/tasks.parquet"
TASKS_LINES = "meta/tasks.jsonl"
EPISODES_FOLDER = "meta/episodes"
EPISODES_LINES = "meta/episodes.jsonl"
STATS_LINES = "meta/episodes_stats.jsonl"
SPLITS_FILE = "splits.json"
SPLITS_VERSION = 1

CHUNK = 1000
V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
V3_EPISODES = EPISODES_FOLDER + "/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"

NO_PICTURE = "refold:no-picture"
"""The `path` of a black image that stands where a frame has none."""

TASK = "task"
PANDAS_INDEX = "__index_level_"
"""How the names of columns begin that pandas leaves behind."""
BOOKKEEPING = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
"""The columns that number the rows. Every write works them out anew."""

_OWN_EPISODE_COLUMNS = re.compile(
    r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|stats|meta)/.*|__index_level_0__"
)
_FIELD = re.compile(r"\{(\w+)(?::(\d{0,2})d?)?\}")
_USUAL_SPLITS = ("train", "val", "valid", "validation", "eval", "test")


def is_bookkeeping_of_episodes(column: str) -> bool:
    return bool(_OWN_EPISODE_COLUMNS.fullmatch(column))


def chunk_size(info: Mapping[str, Any]) -> int:
    return int(info.get("chunks_size") or CHUNK)


def stated_total(info: Mapping[str, Any], name: str) -> int:
    """Of episodes or frames. 0 where info.json does not say."""
    total = info.get(f"total_{name}")
    return total if isinstance(total, int) else 0


def pattern_of(template: str) -> re.Pattern[str]:
    """Matches the paths that a template of numbers gives. The episode's is a named group."""
    texts = [re.escape(text) for text in _FIELD.split(template.removeprefix("./"))[::3]]
    names = [name for name, _ in _FIELD.findall(template)]
    named = names.index("episode_index") if "episode_index" in names else None
    numbers = [r"(?P<episode_index>\d+)" if position == named else r"\d+" for position in range(len(names))]
    return re.compile("".join(text + number for text, number in zip(texts, [*numbers, ""], strict=True)))


def fill(template: str, **values: int | str) -> str:
    """`str.format`, for a template that comes from a dataset and so gets names and zero padding only."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise MetadataError(f"the path template {template!r} has the unknown field {match[1]!r}. Fix it.")
        return str(values[match[1]]).zfill(int(match[2] or 0))

    return _FIELD.sub(value, template).removeprefix("./")


def split_folders(folder: Location) -> list[str]:
    """The splits of a folder that holds one dataset for each."""
    if (folder / SPLITS_FILE).exists():
        listed = (folder / SPLITS_FILE).read_json()
        if isinstance(listed, dict) and listed.get("format") == "lerobot":
            names = listed.get("splits")
            if listed.get("version") != SPLITS_VERSION or not isinstance(names, list):
                raise MetadataError("it is damaged, or needs a newer refold.", file=folder / SPLITS_FILE)
            return [str(name) for name in names]
    if (folder / WORK_FOLDER).exists():
        return []
    return [name for name in _USUAL_SPLITS if (folder / name / INFO_FILE).exists()]
