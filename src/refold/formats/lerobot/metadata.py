"""The files in `meta/`, brought to one form for all versions."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from refold.data.values import Frames
from refold.errors import MetadataError, listing, located, warn
from refold.formats import metadata
from refold.formats.lerobot import layout
from refold.formats.lerobot.arrow import parquet, whole
from refold.formats.lerobot.tasks import Tasks
from refold.storage import FileInfo, Location

Json = dict[str, Any]
_COUNTS = ("total_episodes", "total_frames", "chunks_size")
_SLOWEST, _FASTEST = 0.001, 100_000


class VideoFile(NamedTuple):
    """What the list of episodes says of a video as a whole. Times are in seconds."""

    name: str
    rows: int
    """Of all the episodes that share it."""
    start: float
    stop: float
    is_by_rows: bool
    """Each episode starts where the rows before it would end."""
    others: Mapping[int, Sequence[str]]
    """All the camera's videos by their numbers of rows, unless this is its only one."""


class VideoSpan(NamedTuple):
    """Where an episode lies in a video, in seconds."""

    file: VideoFile
    start: float
    stop: float | None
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
    stills: dict[str, list[str]] = field(default_factory=dict)
    """For a camera that has no video of it, the picture of each row."""
    is_listed: bool = True
    kept: Frames | None = None
    """Its rows, if any are dropped for want of a frame."""

    @property
    def kept_length(self) -> int:
        return self.length if self.kept is None else len(self.kept)


reading = partial(metadata.reading, written_by="lerobot")


def read_info(folder: Location) -> Json:
    with reading(folder / layout.INFO_FILE):
        info: Json = (folder / layout.INFO_FILE).read_json()
        version = str(info["codebase_version"])
        if not version.removeprefix("v").startswith(("2.", "3.")):
            raise MetadataError(f"it is LeRobot {version}, and refold reads v2.0, v2.1 and v3.0. Convert it first.")
        if info.get("storage_format") == "lance":
            raise MetadataError("it is stored with Lance, which refold does not read. Export it to Parquet and MP4.")
        info["fps"] = _frame_rate(info["fps"])
        info["features"] = {key: {**entry, "dtype": str(entry["dtype"])} for key, entry in info["features"].items()}
        info.update({name: _as_whole(info[name]) for name in _COUNTS if name in info})
        for feature in info["features"].values():
            if isinstance(feature.get("shape"), list):
                feature["shape"] = list(map(_as_whole, feature["shape"]))
        return info


def _as_whole(stated: Any) -> Any:
    """3 for 3.0 or "3", as other tools may write it. Anything else stays as it is."""
    with suppress(TypeError, ValueError):
        if not isinstance(stated, int) and float(stated).is_integer():
            return int(float(stated))
    return stated


def _frame_rate(stated: Any) -> float:
    with suppress(TypeError, ValueError):
        rate: float = _as_whole(float(stated)) if isinstance(stated, str) else stated
        if _SLOWEST <= rate <= _FASTEST and not isinstance(rate, bool):
            return rate
    raise MetadataError(
        f"its frame rate is {stated!r}, which is not what lerobot writes. "
        f"Set `fps` to the number of rows in a second, from {_SLOWEST} to {_FASTEST:,}."
    )


def is_v3(info: Json) -> bool:
    return str(info["codebase_version"]).removeprefix("v").startswith("3.")


def _lines(file: Location, problems: list[str]) -> Iterator[Json]:
    """A last line that was not written to its end is one of the `problems`, and any other bad line an error."""
    with file.open() as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                with located(line=number), reading(file):
                    try:
                        parsed = dict(json.loads(line))
                    except ValueError:
                        if line.endswith(b"\n") or line.rstrip().endswith(b"}"):
                            raise
                        problems.append(f"line {number} of meta/{file.name} is cut short")
                        return
                yield parsed


def _table_rows(file: Location, wanted: Callable[[str], bool]) -> list[Json]:
    with parquet(file, error=MetadataError) as table:
        columns = table.read(list(filter(wanted, table.schema_arrow.names)), use_threads=False)
        rows: list[Json] = whole(columns, table.metadata.num_rows).to_pylist()
        return rows


def _read_list(folder: Location, files: Mapping[str, FileInfo], name: str, problems: list[str]) -> list[Json]:
    """What can be read of a list. The rest is among the `problems`."""
    if name not in files:
        problems.append(f"{name} is missing")
    elif not name.endswith(".parquet"):
        return list(_lines(folder / name, problems))
    else:
        try:
            return _table_rows(folder / name, lambda column: not column.startswith("stats/"))
        except MetadataError as error:
            problems.append(f"{name} {'has a wrong checksum' if error.cause else 'is cut short or corrupt'}")
    return []


def read_tasks(folder: Location, files: Mapping[str, FileInfo], v3: bool) -> tuple[Tasks, list[str]]:
    """With what is wrong with them."""
    usual, other = (layout.TASKS_TABLE, layout.TASKS_LINES)[:: 1 if v3 else -1]
    name = other if other in files and usual not in files else usual
    problems: list[str] = []
    with reading(folder / name):
        rows = _read_list(folder, files, name, problems)
        texts = ((int(row["task_index"]), row.get("task", row.get("__index_level_0__"))) for row in rows)
        tasks = Tasks(name, texts)
    return tasks, [*(f"{problem}, so the list of episodes gives the tasks" for problem in problems), *tasks.faults()]


def read_episodes(folder: Location, files: Mapping[str, FileInfo], v3: bool) -> tuple[list[EpisodeEntry], list[str]]:
    """In the order of their numbers, and what kept others from being read."""
    tables = [name for name in files if name.startswith(f"{layout.EPISODES_FOLDER}/") and name.endswith(".parquet")]
    names = (tables or [f"{layout.EPISODES_FOLDER}/"]) if v3 else [layout.EPISODES_LINES]
    entries: dict[int, EpisodeEntry] = {}
    problems: list[str] = []

    def read(name: str) -> list[Json]:
        with reading(folder / name):
            return _read_list(folder, files, name, problems)

    for name, lines in zip(names, folder.each(read, names), strict=True):
        repeated, earlier = [], name
        with reading(folder / name):
            for line in lines:
                try:
                    number, length = int(line["episode_index"]), int(line["length"])
                except (KeyError, TypeError, ValueError, OverflowError):
                    stated = {key: line.get(key) for key in ("episode_index", "length")}
                    raise MetadataError(f"an episode has {stated}. Both must be whole numbers.") from None
                if number in entries:
                    if repr(entries[number].line) != repr(line) and entries[number].line != line:  # NaN is unequal.
                        raise MetadataError(f"it describes episode {number} twice, differently. Remove one entry.")
                    repeated.append(number)
                    earlier = entries[number].stats_file if v3 else name
                entries[number] = EpisodeEntry(number, length, line, name if v3 else layout.STATS_LINES)
        if repeated:
            where = " and ".join(dict.fromkeys([earlier, name]))
            warn(f"episode {listing(repeated, 3)} is listed twice, in {where}. It is read once.", cause="mismatch")
    if v3 and tables and max(entries, default=-1) >= len(entries):  # A gap, which a lost table would explain.
        usual = (layout.fill(layout.V3_EPISODES, chunk_index=0, file_index=number) for number in range(len(tables)))
        problems += [f"{name} is missing" for name in usual if name not in files][:1]
    return [entries[number] for number in sorted(entries)], sorted(problems)


def read_camera_stats(file: Location, cameras: Sequence[str]) -> dict[tuple[int, str], Json]:
    """By episode number and camera. They are a convenience, so whatever cannot be read is worked out anew."""
    names = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")
    found = {}
    try:
        if file.name.endswith(".parquet"):
            columns = {"episode_index", *(f"stats/{key}/{name}" for key in cameras for name in names)}
            for row in _table_rows(file, columns.__contains__):
                for key in cameras:
                    found[row["episode_index"], key] = {name: row.get(f"stats/{key}/{name}") for name in names}
        elif file.info() is not None:
            for line in _lines(file, []):
                found.update(((line["episode_index"], key), line["stats"].get(key)) for key in cameras)
    except (MetadataError, KeyError, AttributeError, TypeError):
        return {}
    return found
