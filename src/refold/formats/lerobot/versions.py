"""Where v3.0 and v2.1 differ in what is written: the names of files, and the lists of episodes and tasks."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic_core

from refold.data.schema import Schema
from refold.data.values import Array
from refold.formats.lerobot import arrow, layout, stats
from refold.formats.lerobot.episode_values import column_name, column_of, parsed
from refold.formats.lerobot.layout import CHUNK
from refold.formats.lerobot.metadata import Json
from refold.storage import Location


class VideoPlace(NamedTuple):
    file: int
    start: float
    stop: float


class EpisodeLine(NamedTuple):
    number: int
    tasks: Sequence[str]
    length: int
    first_index: int
    videos: Mapping[str, VideoPlace]
    summaries: dict[str, Array]
    """By field, a row for each of `stats.NAMES`."""
    values: Mapping[str, Any]
    """The episode-level ones."""


class Version(ABC):
    NAME: ClassVar[str]
    DATA: ClassVar[str]
    VIDEO: ClassVar[str]
    PATTERNS: ClassVar[tuple[str, ...]]
    HAS_QUANTILES: ClassVar[bool]

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def data_file(self, episode: int, file: int) -> str:
        return self._path(self.DATA, episode, file)

    def video_file(self, key: str, episode: int, file: int) -> str:
        return self._path(self.VIDEO, episode, file, key)

    def _path(self, template: str, episode: int, file: int, key: str = "") -> str:
        numbers = {"chunk_index": file // CHUNK, "file_index": file % CHUNK}
        return template.format(**numbers, episode_chunk=episode // CHUNK, episode_index=episode, video_key=key)

    @abstractmethod
    def write_lines(
        self, folder: Location, file: int, lines: Sequence[EpisodeLine], types: Mapping[str, str]
    ) -> list[str]:
        """Write what one task knows of its episodes. Returns the files."""

    @abstractmethod
    def finish(self, folder: Location, written: Sequence[str], tasks: Sequence[str]) -> list[str]:
        """Takes the files of all tasks, and returns those of the dataset."""

    @abstractmethod
    def more_info(self, episodes: int, cameras: int) -> Json: ...


class V3(Version):
    NAME, DATA, VIDEO = "v3.0", layout.V3_DATA, layout.V3_VIDEO
    HAS_QUANTILES = True
    PATTERNS = (layout.TASKS_TABLE, f"{layout.EPISODES_FOLDER}/chunk-*.parquet")

    def write_lines(
        self, folder: Location, file: int, lines: Sequence[EpisodeLine], types: Mapping[str, str]
    ) -> list[str]:
        def numbers(values: Iterable[Any], dtype: str = "int64") -> Any:
            array = np.array(list(values), dtype)
            return arrow.numbers_to_arrow(array, arrow.arrow_type(dtype, (None,) * (array.ndim - 1)))

        def located(prefix: str, files: Sequence[int]) -> dict[str, Any]:
            chunks, within = np.divmod(files, CHUNK)
            return {f"{prefix}/chunk_index": numbers(chunks), f"{prefix}/file_index": numbers(within)}

        columns = {
            "episode_index": numbers(line.number for line in lines),
            "tasks": arrow.list_to_arrow((list(line.tasks) for line in lines), pa.list_(pa.string())),
            "length": numbers(line.length for line in lines),
            **located("data", [file] * len(lines)),
            "dataset_from_index": numbers(line.first_index for line in lines),
            "dataset_to_index": numbers(line.first_index + line.length for line in lines),
        }
        for key in lines[0].videos:
            columns.update(located(f"videos/{key}", [line.videos[key].file for line in lines]))
            columns[f"videos/{key}/from_timestamp"] = numbers((line.videos[key].start for line in lines), "float64")
            columns[f"videos/{key}/to_timestamp"] = numbers((line.videos[key].stop for line in lines), "float64")
        for key in lines[0].values:
            columns[column_name(key)] = column_of(
                [line.values[key] for line in lines], self.schema[key], types.get(key)
            )
        counts = numbers([line.length] for line in lines)
        for key in (key for key in lines[0].summaries if stats.suits_lerobot(self.schema[key])):
            for name, rows in zip(stats.NAMES, np.stack([line.summaries[key] for line in lines], 1), strict=False):
                columns[f"stats/{key}/{name}"] = numbers(rows, "float64")
            columns[f"stats/{key}/count"] = counts
        columns.update(located("meta/episodes", [file] * len(lines)))
        name = self._path(layout.V3_EPISODES, 0, file)
        _write_table(folder / name, columns)
        return [name]

    def finish(self, folder: Location, written: Sequence[str], tasks: Sequence[str]) -> list[str]:
        # lerobot looks a task up in the pandas index. Without this, every task would be its number.
        about = [
            {"name": name, "field_name": name, "pandas_type": pandas, "numpy_type": numpy, "metadata": None}
            for name, pandas, numpy in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
        ]
        pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": about})
        columns = {
            "task_index": arrow.numbers_to_arrow(np.arange(len(tasks), dtype=np.int64), pa.int64()),
            "task": arrow.list_to_arrow(tasks, pa.string()),
        }
        _write_table(folder / layout.TASKS_TABLE, columns, {"pandas": pandas})
        return [*written, layout.TASKS_TABLE]

    def more_info(self, episodes: int, cameras: int) -> Json:
        return {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}


def _write_table(file: Location, columns: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    table = pa.Table.from_arrays(list(columns.values()), list(columns), metadata=metadata)
    with file.create() as opened:
        pq.write_table(table, opened, use_dictionary=False, write_statistics=False)


class V21(Version):
    NAME, DATA, VIDEO = "v2.1", layout.V2_DATA, layout.V2_VIDEO
    HAS_QUANTILES = False
    _LISTS = (layout.EPISODES_LINES, layout.STATS_LINES)
    PATTERNS = (layout.TASKS_LINES, *_LISTS, *(f"{name}.part-*" for name in _LISTS))

    def write_lines(
        self, folder: Location, file: int, lines: Sequence[EpisodeLine], types: Mapping[str, str]
    ) -> list[str]:
        episodes, statistics = (f"{name}.part-{file}" for name in self._LISTS)
        _write_lines(folder / episodes, map(self._episode, lines))
        # It prints floats several times as fast as `json` does.
        (folder / statistics).write(b"".join(pydantic_core.to_json(self._stats(line)) + b"\n" for line in lines))
        return [episodes, statistics]

    def _episode(self, line: EpisodeLine) -> Json:
        values = {column_name(key): parsed(value, self.schema[key]) for key, value in line.values.items()}
        return {"episode_index": line.number, "tasks": line.tasks, "length": line.length, **values}

    def _stats(self, line: EpisodeLine) -> Json:
        found = {}
        for key, rows in line.summaries.items():
            if stats.suits_lerobot(self.schema[key]):
                # lerobot 0.3 insists on three channels there, even for depth.
                moments = rows[: len(stats.MOMENTS)]
                moments = np.broadcast_to(moments, (len(moments), 3, 1, 1)) if "image" in key else moments
                found[key] = stats.as_json(moments, line.length)
        return {"episode_index": line.number, "stats": found}

    def finish(self, folder: Location, written: Sequence[str], tasks: Sequence[str]) -> list[str]:
        _write_lines(folder / layout.TASKS_LINES, ({"task_index": n, "task": text} for n, text in enumerate(tasks)))
        for name in self._LISTS:
            with (folder / name).create() as whole:
                parts = (folder / part for part in written if part.startswith(name))
                whole.writelines(folder.each(lambda part: part.read(), parts))
        return [*(name for name in written if not name.startswith(self._LISTS)), layout.TASKS_LINES, *self._LISTS]

    def more_info(self, episodes: int, cameras: int) -> Json:
        return {"total_videos": episodes * cameras, "total_chunks": -(-episodes // CHUNK)}


def _write_lines(file: Location, lines: Iterable[Json]) -> None:
    with file.create() as opened:
        opened.writelines(json.dumps(line).encode() + b"\n" for line in lines)
