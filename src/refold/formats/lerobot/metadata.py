"""The files in `meta/`, brought to one form for all versions."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from refold.errors import MetadataError, located
from refold.formats import metadata
from refold.formats.lerobot import layout
from refold.formats.lerobot.arrow import parquet, unescaped
from refold.storage import FileInfo, Location

Json = dict[str, Any]


class VideoSpan(NamedTuple):
    """Where an episode lies in a video, in seconds."""

    file: str
    start: float
    stop: float | None
    rows_in_file: int
    """Of all the episodes that share it."""
    file_start: float
    """Where the first of those starts."""
    overlaps: bool = False
    """Another episode claims some of the same time."""


@dataclass
class EpisodeEntry:
    number: int
    length: int
    line: Json
    """As the metadata has it, without statistics."""
    stats_file: str
    data: str = ""
    videos: dict[str, VideoSpan] = field(default_factory=dict)


reading = partial(metadata.reading, written_by="lerobot")


def read_info(folder: Location) -> Json:
    with reading(folder / layout.INFO_FILE):
        info: Json = (folder / layout.INFO_FILE).read_json()
        version = str(info["codebase_version"])
        if not version.removeprefix("v").startswith(("2.", "3.")):
            raise MetadataError(f"it is LeRobot {version}, and refold reads v2.0, v2.1 and v3.0. Convert it first.")
        if info.get("storage_format") == "lance":
            raise MetadataError("it is stored with Lance, which refold does not read. Export it to Parquet and MP4.")
        if not 0 < info["fps"] < math.inf:
            raise MetadataError(f"its frame rate is {info['fps']}. Fix it.")
        info["features"] = {key: {**entry, "dtype": str(entry["dtype"])} for key, entry in info["features"].items()}
        return info


def is_v3(info: Json) -> bool:
    return str(info["codebase_version"]).removeprefix("v").startswith("3.")


def _lines(file: Location) -> Iterator[Json]:
    if file.info() is None:
        raise MetadataError("the file is missing. Copy or download the dataset again.", file=file)
    with file.open() as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                with located(line=number), reading(file):
                    parsed = dict(json.loads(line))
                yield parsed


def _table_rows(file: Location, wanted: Callable[[str], bool]) -> list[Json]:
    with parquet(file, error=MetadataError) as table:
        rows: list[Json] = table.read(list(filter(wanted, table.schema_arrow.names)), use_threads=False).to_pylist()
        return rows


def _episode_tables(files: Mapping[str, FileInfo]) -> list[str]:
    return [name for name in files if name.startswith(f"{layout.EPISODES_FOLDER}/") and name.endswith(".parquet")]


def read_tasks(folder: Location, files: Mapping[str, FileInfo], v3: bool) -> dict[int, str]:
    usual, other = (layout.TASKS_TABLE, layout.TASKS_LINES)[:: 1 if v3 else -1]
    file = folder / (other if other in files and usual not in files else usual)
    with reading(file):
        rows = _table_rows(file, bool) if file.name.endswith(".parquet") else _lines(file)
        tasks = {int(row["task_index"]): row["task" if "task" in row else "__index_level_0__"] for row in rows}
        return {number: unescaped(str(text)) for number, text in sorted(tasks.items())}


def read_episodes(folder: Location, files: Mapping[str, FileInfo], v3: bool) -> list[EpisodeEntry]:
    """In the order of their numbers."""
    names = _episode_tables(files) if v3 else [layout.EPISODES_LINES]
    if not names:
        raise MetadataError(f"{layout.EPISODES_FOLDER} holds no table. Copy or download it again.", file=folder)
    entries: dict[int, EpisodeEntry] = {}

    def read(name: str) -> Iterable[Json]:
        with reading(folder / name):
            return _table_rows(folder / name, lambda c: not c.startswith("stats/")) if v3 else _lines(folder / name)

    for name, lines in zip(names, folder.each(read, names), strict=True):
        with reading(folder / name):
            for line in lines:
                number = int(line["episode_index"])
                if number in entries and entries[number].line != line:
                    raise MetadataError(f"it describes episode {number} twice, differently. Remove the wrong entry.")
                entries[number] = EpisodeEntry(number, int(line["length"]), line, name if v3 else layout.STATS_LINES)
    return [entries[number] for number in sorted(entries)]


def read_camera_stats(file: Location, cameras: Sequence[str]) -> dict[tuple[int, str], Json]:
    """By episode number and camera. They are a convenience, so whatever cannot be read is worked out anew."""
    names = ("min", "max", "mean", "std")
    found = {}
    try:
        if file.name.endswith(".parquet"):
            columns = {"episode_index", *(f"stats/{key}/{name}" for key in cameras for name in names)}
            for row in _table_rows(file, columns.__contains__):
                for key in cameras:
                    found[row["episode_index"], key] = {name: row.get(f"stats/{key}/{name}") for name in names}
        else:
            for line in _lines(file):
                found.update(((line["episode_index"], key), line["stats"].get(key)) for key in cameras)
    except (MetadataError, KeyError, AttributeError, TypeError):
        return {}
    return found
