"""Open a LeRobot folder, and turn its rows and videos into episodes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.dataset import Dataset, Listing, Reader, Shard
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.kinds import attach_cameras, attach_rows
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.data.values import Array, box, dense
from refold.errors import DataError, MetadataError, listing, located, warn
from refold.formats.combining import Combined, beside_each_other
from refold.formats.lerobot import bookkeeping, features, layout, locating, metadata
from refold.formats.lerobot.arrow import element_of, parquet, unescaped
from refold.formats.lerobot.columns import EpisodeVideo, ImageColumn, RowColumn, TaskColumn, VideoColumn, image_bytes
from refold.formats.lerobot.convert import LeRobotConventions
from refold.formats.lerobot.metadata import EpisodeEntry, Json, reading
from refold.formats.lerobot.rows import RowFile, Rows
from refold.formats.provenance import Provenance
from refold.media.video.decoding import Decoders
from refold.media.video.track import RESTORE, Track, read_track
from refold.storage import FileInfo, Location
from refold.utils.lru import SizedCache

_CACHED_TRACK_BYTES = 32 << 20
_TABLES_OF_STATISTICS = 64
_FILES_TO_PROBE = 8
_FILES_TO_COUNT = 256
_LARGE_BYTES = 8 << 10


class LeRobotReader(Reader):
    format = "lerobot"
    conventions = LeRobotConventions()
    # Shared by all datasets, as the blocks of rows are.
    _tracks = SizedCache[Track](_CACHED_TRACK_BYTES, lambda track: 4096 + 64 * len(track))
    _decoders = Decoders()

    def __init__(
        self, location: Location, known: tuple[Mapping[str, FileInfo], list[EpisodeEntry]] | None = None
    ) -> None:
        """`known` is what another reader found, which from a bucket may have taken thousands of requests."""
        self.location = self.folder = folder = location
        self.name = location.resolve().name
        self._info = info = metadata.read_info(folder)
        self._is_v3 = metadata.is_v3(info)
        # Hidden folders hold Git's copy of every file, or the Hub client's.
        self.files = known[0] if known else folder.files(deep=True, hidden=False, links=True)
        self._tasks = metadata.read_tasks(folder, self.files, self._is_v3)
        self._rows = Rows(folder)
        self._camera_stats = functools.lru_cache(_TABLES_OF_STATISTICS)(self._read_camera_stats)
        self._checked: set[tuple[str, int]] = set()
        self._entries = entries = known[1] if known else metadata.read_episodes(folder, self.files, self._is_v3)
        modality = (folder / layout.MODALITY_FILE).read_json() if layout.MODALITY_FILE in self.files else {}
        with reading(folder / layout.INFO_FILE):
            locating.locate_rows(info, entries, self.files, self._rows)
            for entry in entries:
                if entry.data not in self.files:
                    self.locate(entry.data)  # Refuses a path that leads outside.
            self._splits = locating.splits_of(info, entries)
            schema = self._describe(entries)
            self._codes = {
                key: features.depth_codes(info["features"][key]) if schema[key].dtype == "uint16" else None
                for key in (entries[0].videos if entries else ())
            }
            for fault, cause in (
                bookkeeping.faults_of_tables(folder, self.files, entries) if self._is_v3 and not known else ()
            ):
                warn(f"in {self.name}, {fault}. A copy by `refold run` fixes that.", cause=cause)
        with reading(folder / layout.MODALITY_FILE):
            self.schema = attach_rows(attach_cameras(features.as_annotations(schema, modality, self._tasks)))
        self.shards = locating.shards_of(self._splits, self.files)
        self._rows.large = {
            key for key, field in schema.items() if field.encoding or field.nominal_bytes > _LARGE_BYTES
        }
        about = {name: info[name] for name in ("robot_type", "tools") if name in info}
        self.tasks = list(self._tasks.values())
        self.native = {"lerobot": {"info": about, "tasks": self.tasks, "modality": modality}}

    def __reduce__(self) -> tuple[Any, ...]:
        known = (self.files, self._entries) if self.is_remote else None
        return LeRobotReader, (self.location, known), {"name": self.name}

    @property
    def written_as(self) -> str:
        return self.format if self._is_v3 else layout.V21

    def _describe(self, entries: Sequence[EpisodeEntry]) -> Schema:
        provenance = Provenance.read(self.folder)
        describe = features.Describer(Schema.from_dict(provenance.output) if provenance else Schema())
        declared: Mapping[str, Json] = self._info["features"]
        first = self._first_rows(entries)
        fields = []
        for key in {**declared, **first}:
            feature = declared.get(key)
            with located(field=key):
                if feature and feature["dtype"] == "video":
                    if locating.locate_videos(self._info, entries, self.files, key):
                        fields.append(describe.video(key, feature, self._first_track(entries, key)))
                    else:
                        message = f"{self.name} declares the camera {key!r}, which has no files. It is left out."
                        warn(message, cause="mismatch", field=key)
                elif key not in first:
                    describe.corrections.append(f"there is no column {key!r}")
                elif feature and feature["dtype"] == "image":
                    images = (image_bytes(cell, self.folder) for cell in first[key].to_pylist())
                    fields.append(describe.image(key, feature, next(filter(None, images), None)))
                elif not key.startswith("__index_level_"):  # What pandas leaves behind.
                    fields.append(describe.column(key, feature, first[key]))
        if "task_index" in first and layout.TASK not in first:
            fields.append(Field(layout.TASK, "text", "string", role="instruction"))
        self._of_episodes = describe.of_episodes(entries)
        for name, found in (("episodes", len(entries)), ("frames", sum(entry.length for entry in entries))):
            if self._info.get(f"total_{name}", found) != found:
                describe.corrections.append(f"there are {found} {name}, not {self._info[f'total_{name}']}")
                describe.is_miscounted = True
        if describe.corrections:
            warn(
                f"info.json of {self.name} is wrong, so its files are followed: {listing(describe.corrections, 6)}.",
                cause="mismatch" if describe.is_miscounted else None,
            )
        self._has_task_column = layout.TASK in first
        return Schema([*fields, *self._of_episodes.values()], self._info["fps"])

    def _first_rows(self, entries: Sequence[EpisodeEntry]) -> dict[str, Any]:
        """The first few values of each column."""
        names = {entry.data: None for entry in entries if entry.data in self.files}
        problem = MetadataError(f"no data file holds any rows. {RESTORE}", file=self.folder)
        for name in islice(names, _FILES_TO_PROBE):
            try:
                with parquet(self.folder / name, error=MetadataError) as file:
                    if file.metadata.num_rows:
                        batch = next(file.iter_batches(8, use_threads=False))
                        return dict(zip(batch.schema.names, batch.columns, strict=True))
            except MetadataError as error:  # Unless all are so, whoever reads its episodes will be told.
                problem = error
        raise problem

    def _first_track(self, entries: Sequence[EpisodeEntry], key: str) -> Track | None:
        names = {entry.videos[key].file: None for entry in entries if entry.videos[key].file in self.files}
        for name in islice(names, _FILES_TO_PROBE):
            with suppress(DataError):  # Whoever reads its episodes will be told.
                return self._track(name)
        return None

    def _track(self, name: str) -> Track:
        return self._tracks.get((self._rows, name), lambda: self._read_track(name))

    def _read_track(self, name: str) -> Track:
        if name not in self.files:
            raise DataError(f"the video is missing. {RESTORE}")
        location = self.folder / name
        with location.open() as file:
            return read_track(file, location.read)

    def lengths(self, span: Span) -> Sequence[int]:
        """From the metadata. Where that is in doubt or the files are few, they are asked."""
        entries = self._splits[span.split][span.start : span.stop]
        total = sum(entry.length for entries in self._splits.values() for entry in entries)
        if total != self._info.get("total_frames") or len({entry.data for entry in entries}) <= _FILES_TO_COUNT:
            return list(self.folder.each(self._count_rows, entries))
        return [entry.length for entry in entries]

    def listings(self, split: str) -> Sequence[Listing] | None:
        stated = [(entry.length, entry.line.get("tasks")) for entry in self._splits[split]]
        if not all(isinstance(tasks, list) for _, tasks in stated):
            return None
        return [Listing(n, [*{unescaped(str(task)): 0 for task in tasks or ()}]) for n, tasks in stated]

    def _count_rows(self, entry: EpisodeEntry) -> int:
        with suppress(DataError):  # Whoever reads the episode will be told.
            return len(self._find_rows(entry)[1])
        return entry.length

    def files_of(self, span: Span, shard: Shard) -> Iterator[tuple[str, int | None]]:
        for index in range(span.start, span.stop):
            yield from ((name, index) for name in locating.files_of(self._splits[span.split][index]))

    def close(self) -> None:
        self._decoders.close()
        self._rows.close()
        self._tracks.clear()

    def _find_rows(self, entry: EpisodeEntry) -> tuple[RowFile, range]:
        file = self._rows.file(entry.data)
        if not self._is_v3:
            return file, range(file.length)
        if entry.number not in file.episodes and entry.number in self._holders:
            warn(f"the table of episodes of {self.name} names wrong data files. The files are searched.")
            file = self._rows.file(self._holders[entry.number])
        rows = file.episodes.get(entry.number, range(0))
        if rows is None or (entry.length and not rows):
            raise DataError(f"its rows are {'scattered' if rows is None else 'missing'}. {RESTORE}")
        return file, rows

    @functools.cached_property
    def _holders(self) -> dict[int, str]:
        return {number: name for name in locating.data_files(self.files) for number in self._rows.file(name).episodes}

    def _read_camera_stats(self, table: str) -> dict[tuple[int, str], Json]:
        return metadata.read_camera_stats(self.folder / table, list(self._codes))

    def episode(self, split: str, index: int) -> Episode:
        episode = self._open(split, index)
        with located(**episode.place):
            for fault in bookkeeping.faults_of_rows(episode, self._splits[split][index]):
                warn(f"episode {index} of {self.name} {fault}.", cause="mismatch", episode=index)
        self._checked.add((split, index))
        return episode

    def seek(self, split: str, index: int) -> Episode:
        return self._open(split, index) if (split, index) in self._checked else self.episode(split, index)

    def _open(self, split: str, index: int) -> Episode:
        entry = self._splits[split][index]
        place = {"file": self.folder / entry.data, "split": split, "episode": index}
        with located(**place):
            file, span = self._find_rows(entry)
            if len(span) != entry.length:
                fault = f"has {len(span)} rows, not the {entry.length} that it declares"
                warn(f"episode {index} of {self.name} {fault}.", cause="mismatch", episode=index)
            rows = np.arange(span.start, span.stop)
            columns: dict[str, Column] = {}
            for key, field in self.schema.items():
                if key in entry.videos:
                    columns[key] = VideoColumn(self._video(entry, field, len(rows), place))
                elif not field.per_episode:
                    stored = RowColumn(field, rows, self._rows, file)
                    columns[key] = ImageColumn(stored, self.folder) if field.encoding else stored
            if layout.TASK in columns and not self._has_task_column:
                columns[layout.TASK] = TaskColumn(columns["task_index"], self._tasks)
            for name, field in self._of_episodes.items():
                with located(field=field.key):
                    value = box([element_of(features.episode_value(entry.line.get(name), field), field)])
                stacked = None if field.is_ragged else dense(value, field)
                columns[field.key] = ArrayColumn(value if stacked is None else stacked, is_constant=True)
        native = {"tasks": self._tasks, "listed": entry.line.get("tasks"), "length": len(rows)}
        return Episode(self.schema, columns, len(rows), place, {"lerobot": native})

    def _video(self, entry: EpisodeEntry, field: Field, length: int, place: Json) -> EpisodeVideo:
        timestamps = self.schema.get("timestamp")

        def read_timestamps() -> Array:
            regular: Array = np.arange(length) / self._info["fps"]
            if timestamps is None:
                return regular
            file, rows = self._find_rows(entry)
            column = RowColumn(timestamps, np.array(rows), self._rows, file)
            stored = column.read(np.arange(length), Reading()).astype(np.float64)
            # Late in a long episode, float32 is coarser than a tick.
            is_regular = stored.astype(np.float32) == regular.astype(np.float32)
            return np.asarray(np.where(is_regular, regular, np.nan_to_num(stored)))

        span = entry.videos[field.key]
        return EpisodeVideo(
            field,
            span._replace(rows_in_file=span.rows_in_file + length - entry.length),
            length,
            {**place, "file": self.folder / span.file, "field": field.key},
            self._track,
            read_timestamps,
            lambda: self._camera_stats(entry.stats_file).get((entry.number, field.key)),
            self._decoders,
            self._codes[field.key],
        )


def read_splits(location: Location) -> Combined:
    """A folder with one dataset for each split."""
    parts = {name: Dataset(LeRobotReader(location / name)) for name in layout.split_folders(location)}
    return beside_each_other(location, parts)
