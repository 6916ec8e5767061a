"""The side files that refold understands: scores of frames, the names of subtasks, and SARM's proportions."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from refold.data.dataset import Reader
from refold.data.values import Array, Frames
from refold.errors import DataError, MetadataError, listing, warn
from refold.formats.lerobot.arrow import parquet
from refold.storage import Location

SUBTASKS_FILE = "meta/subtasks.parquet"
SUBTASK_INDEX = "subtask_index"
PROPORTIONS_FILE = re.compile(r"meta/temporal_proportions_(\w+)\.json")

_SCORES_FILE = re.compile(r"(scores/|meta/)?[^/]+\.parquet")
_FRAME_COLUMNS = ("index", "episode_index", "frame_index")
_OTHER_REFERENCE = re.compile(r"(^|_)(frame|index|idx|time|timestamp)s?$")
_DATASET, _INFO = b"lerobot.scores.dataset", b"lerobot.scores.info"


class Placed(NamedTuple):
    """Where an output episode lay in the source. It is JSON."""

    source: int
    episode: int
    first_index: int | None
    runs: Sequence[Sequence[int]]
    """The numbers of its frames, as the arguments of ranges."""

    @property
    def frames(self) -> Frames:
        return np.concatenate([np.arange(*run) for run in self.runs])


def as_runs(frames: Frames) -> list[list[int]]:
    step = max(1, int(frames[1] - frames[0])) if len(frames) > 1 else 1
    runs = np.split(frames, np.flatnonzero(np.diff(frames) != step) + 1)
    return [[int(run[0]), int(run[-1]) + 1, step] for run in runs]


def _read(file: Location) -> Any:
    with parquet(file, error=MetadataError) as opened:
        return opened.read(use_threads=False)


def scores_schema(reader: Reader, name: str) -> Any:
    """The schema, if the file has rows for frames, as `scores/` and the older `sarm_progress.parquet` do."""
    if _SCORES_FILE.fullmatch(name):
        with (
            suppress(DataError, ValueError, TypeError),
            parquet(reader.locate(name)) as file,
        ):  # One that is damaged is copied unread.
            schema = file.schema_arrow
            others = (column for column in schema.names if column not in _FRAME_COLUMNS)
            is_plain = _identity(schema) or not any(map(_OTHER_REFERENCE.search, others))
            if is_plain and all(
                c in schema.names and pa.types.is_integer(schema.field(c).type) for c in _FRAME_COLUMNS[1:]
            ):
                return schema
    return None


def _identity(schema: Any) -> dict[str, Any]:
    return dict(json.loads((schema.metadata or {}).get(_DATASET, "{}")))


def are_same_score(schema: Any, other: Any) -> bool:
    return bool(schema.equals(other) and (schema.metadata or {}).get(_INFO) == (other.metadata or {}).get(_INFO))


def write_scores(target: Location, files: Mapping[int, Location], schema: Any, episodes: Sequence[Placed]) -> None:
    """`files` has each source's. lerobot wants a row group for each episode, and the dataset's totals."""
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key != b"pandas"}
    if identity := _identity(schema):
        totals = {"total_episodes": len(episodes), "total_frames": sum(len(own.frames) for own in episodes)}
        metadata[_DATASET] = json.dumps(identity | totals, sort_keys=True, separators=(",", ":")).encode()
    schema = schema.with_metadata(metadata)
    with target.create() as file, pq.ParquetWriter(file, schema) as writer:
        for rows in _scored_episodes(files, episodes):
            writer.write_table(rows, row_group_size=len(rows))


def _scored_episodes(files: Mapping[int, Location], episodes: Sequence[Placed]) -> Iterator[Any]:
    source, first_index, misaligned = None, 0, []
    for number, episode in enumerate(episodes):
        frames = episode.frames
        start, first_index = first_index, first_index + len(frames)
        if episode.source not in files:
            continue
        if source != episode.source:
            source, table = episode.source, _read(files[episode.source])
            table = table.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
            owners = table["episode_index"].to_numpy()
        low, high = np.searchsorted(owners, [episode.episode, episode.episode + 1])
        rows = table.slice(low, high - low)
        scored = rows["frame_index"].to_numpy()
        is_checkable = "index" in rows.column_names and episode.first_index is not None
        if is_checkable and (rows["index"].to_numpy() - scored != episode.first_index).any():
            misaligned.append((files[episode.source].name, episode.episode))
        elif len(new := np.flatnonzero(np.isin(frames, scored))):
            rows = rows.take(np.searchsorted(scored, frames[new]))
            for name, values in zip(_FRAME_COLUMNS, (start + new, np.full(len(new), number), new), strict=True):
                if (position := rows.schema.get_field_index(name)) >= 0:
                    rows = rows.set_column(position, rows.field(name), pa.array(values, rows.field(name).type))
            yield rows
    if misaligned:
        numbers = listing((number for _, number in misaligned), 8)
        warn(f"{misaligned[0][0]} did not line up with the source's episode {numbers}, whose scores are left out.")


class Subtasks:
    """The tables of several sources as one. The first's numbers stay, and each further name gets the next."""

    def __init__(self, files: Mapping[int, Location]) -> None:
        self._numbers: dict[int, dict[int, int]] = {}
        self._rows: dict[tuple[str, ...], dict[str, Any]] = {}
        self._listed: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._schema, free = None, 0
        for source, file in files.items():
            table, is_first = _read(file), self._schema is None
            self._schema = table.schema if is_first else self._schema
            # pandas calls an index that has no name so.
            names = ["subtask" if name == "__index_level_0__" else name for name in table.column_names]
            self._names = names if is_first else self._names
            if SUBTASK_INDEX not in names or set(names) != set(self._names):
                raise MetadataError(
                    f"it needs {SUBTASK_INDEX!r} and the first source's columns to be merged.", file=file
                )
            self._numbers[source] = {}
            for row in table.rename_columns(names).to_pylist():
                old = row[SUBTASK_INDEX]
                text = tuple(str(row[name]) for name in self._names if name != SUBTASK_INDEX)
                if is_first or text not in self._rows:
                    self._listed.append({**row, SUBTASK_INDEX: old if is_first else free})
                    self._rows.setdefault(text, self._listed[-1])
                    free = max(free, self._listed[-1][SUBTASK_INDEX] + 1)
                self._numbers[source][old] = old if is_first else self._rows[text][SUBTASK_INDEX]

    def renumbered(self, source: int, values: Array) -> Array:
        """A negative number marks a frame that has no subtask."""
        numbers = self._numbers.get(source, {})
        used, positions = np.unique(values, return_inverse=True)
        if unknown := [number for number in used.tolist() if number >= 0 and number not in numbers]:
            raise DataError(f"{SUBTASKS_FILE} has no subtask {unknown[0]}. Add it there.", field=SUBTASK_INDEX)
        return np.array([numbers.get(n, n) for n in used.tolist()], values.dtype)[positions].reshape(values.shape)

    def write(self, target: Location) -> None:
        columns = [[row[name] for row in self._listed] for name in self._names]
        with target.create() as file:
            pq.write_table(pa.table(columns, schema=self._schema), file)


def names_in_proportions(file: Location) -> list[str]:
    proportions = file.read_json()
    if not isinstance(proportions, dict):
        raise MetadataError("it must give each subtask's name a number. Fix it or remove it.", file=file)
    return list(proportions)


def write_proportions(target: Location, files: Sequence[Location], episodes: Sequence[Mapping[str, float]]) -> None:
    """From each episode's durations, by SARM's formula. It numbers the subtasks in this file's order, so all stay."""
    shares: dict[str, list[float]] = {name: [] for file in files for name in names_in_proportions(file)}
    for durations in episodes:
        total = sum(durations.values())
        for name in shares.keys() & durations.keys() if total > 0 else ():
            shares[name].append(durations[name] / total)
    means = {name: float(np.mean(own or 0)) for name, own in shares.items()}
    total = sum(means.values())
    target.write_json({name: mean / total if total else 1 / len(means) for name, mean in means.items()})
