"""The names of a LeRobot dataset's files and columns."""

from __future__ import annotations

import re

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

TASK = "task"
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
_USUAL_SPLITS = ("train", "val", "valid", "validation", "eval", "test")


def is_bookkeeping_of_episodes(column: str) -> bool:
    return bool(_OWN_EPISODE_COLUMNS.fullmatch(column))


def fill(template: str, **values: int | str) -> str:
    """`str.format`, for a template that comes from a dataset and so gets names and zero padding only."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise MetadataError(f"the path template {template!r} has the unknown field {match[1]!r}. Fix it.")
        return str(values[match[1]]).zfill(int(match[2] or 0))

    return re.sub(r"\{(\w+)(?::(\d{0,2})d?)?\}", value, template).removeprefix("./")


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
