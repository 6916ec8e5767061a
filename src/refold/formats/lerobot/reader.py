"""Open a LeRobot folder, and turn its rows and videos into episodes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.dataset import Dataset, Listing, Reader, Shard
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.kinds import attach_cameras, attach_rows
from refold.data.splits import Span
from refold.data.values import Array, box, dense
from refold.errors import DataError, listing, located, warn
from refold.formats.combining import Combined, beside_each_other
from refold.formats.lerobot import bookkeeping, features, layout, locating, metadata
from refold.formats.lerobot.arrow import element_of, unescaped
from refold.formats.lerobot.columns import DeferredColumn, EpisodeVideo, ImageColumn, RowColumn, StillsColumn
from refold.formats.lerobot.convert import LeRobotConventions
from refold.formats.lerobot.describing import describe
from refold.formats.lerobot.inventory import Inventory, take_inventory
from refold.formats.lerobot.metadata import EpisodeEntry, Json, reading
from refold.formats.lerobot.modality import with_parts
from refold.formats.lerobot.rows import RowFile, Rows
from refold.formats.lerobot.tasks import TaskColumn
from refold.media.timing import NONE
from refold.media.video.column import VideoColumn
from refold.media.video.decoding import Decoders
from refold.media.video.track import RESTORE, Track, read_track
from refold.storage import Location
from refold.utils.lru import SizedCache
from refold.utils.paging import Pager

_CACHED_TRACK_BYTES = 32 << 20
_FRAMES_WORTH_PAGING = 2000
_TABLES_OF_STATISTICS = 64
_FILES_TO_COUNT = 256
_LARGE_BYTES = 8 << 10


class LeRobotReader(Reader):
    format = "lerobot"
    conventions = LeRobotConventions()
    # Shared by all datasets, as the blocks of rows are.
    _tracks = SizedCache[Track](_CACHED_TRACK_BYTES, lambda track: track.bytes_in_memory)
    _decoders = Decoders()

    def __init__(
        self, location: Location, options: Mapping[str, str] | None = None, known: Inventory | None = None
    ) -> None:
        """`known` is what another reader found, which from a bucket may have taken thousands of requests."""
        self.location = self.folder = folder = location
        self.name = location.resolve().name
        self.options = dict(options or {})
        self._info = info = metadata.read_info(folder)
        self._is_v3 = metadata.is_v3(info)
        # Hidden folders hold Git's copy of every file, or the Hub client's.
        self.files = known.files if known else folder.files(deep=True, hidden=False, links=True)
        self._tasks, of_tasks = metadata.read_tasks(folder, self.files, self._is_v3)
        self._rows = Rows(folder, self.files, info["features"])
        self._camera_stats = functools.lru_cache(_TABLES_OF_STATISTICS)(self._read_camera_stats)
        self._checked: dict[tuple[str, int], bool] = {}
        """Whether each was without fault. Those need no second check, and a rewrite opens every episode twice."""
        self._row_counts: dict[int, int] = {}
        """By episode number, of the data files that `seek` has come by."""
        self._times_parsed: Counter[str] = Counter()
        self._page_out = Pager()
        self._inventory = inventory = known or take_inventory(
            folder, self.files, info, self._rows, self._track, self.options.get("unlisted")
        )
        self.left_out, entries = inventory.left_out, inventory.entries
        modality = (folder / layout.MODALITY_FILE).read_json() if layout.MODALITY_FILE in self.files else {}
        with reading(folder / layout.INFO_FILE):
            self._splits = locating.splits_of(info, entries)
            self._described = describe(folder, self.name, info, inventory, self._rows, self._track)
            schema = self._described.schema
            self._codes = {
                key: features.depth_codes(info["features"][key]) if schema[key].dtype == "uint16" else None
                for key in inventory.cameras
            }
            of_tables = bookkeeping.faults_of_tables(folder, entries) if self._is_v3 and not known else ()
            for fault, cause in (*((fault, None) for fault in of_tasks), *of_tables):
                warn(f"in {self.name}, {fault}. A copy by `refold run` fixes that.", cause=cause)
        with reading(folder / layout.MODALITY_FILE):
            schema = with_parts(schema, modality)
            self.schema = attach_rows(attach_cameras(features.as_annotations(schema, modality, self._tasks.texts)))
        self.shards = locating.shards_of(self._splits, self.files)
        self._rows.optional = self._described.later_columns
        self._rows.large = {
            key for key, field in schema.items() if field.encoding or field.nominal_bytes > _LARGE_BYTES
        }
        about = {name: info[name] for name in ("robot_type", "tools") if name in info}
        self.tasks = self._tasks.with_those_of(entry.line.get("tasks") for entry in entries)
        self.native = {"lerobot": {"info": about, "tasks": list(self._tasks.texts.values()), "modality": modality}}
        if self._drops_rows and not known:
            self._drop_rows_without_frames()

    @property
    def _drops_rows(self) -> bool:
        return self.options.get("missing_frames") == "drop"

    def __reduce__(self) -> tuple[Any, ...]:
        known = self._inventory if self.is_remote or self._drops_rows else None
        return LeRobotReader, (self.location, self.options, known), {"name": self.name}

    @property
    def written_as(self) -> str:
        return self.format if self._is_v3 else layout.V21

    def _track(self, name: str) -> Track:
        return self._tracks.get((self._rows, name), lambda: self._read_track(name))

    def _read_track(self, name: str) -> Track:
        if name not in self.files:
            raise DataError(f"the video is missing. {RESTORE}")
        location = self.folder / name
        with location.open() as file:
            track = read_track(file, location.read)
        # A shuffle over more video than the cache holds would otherwise parse a whole index for every frame.
        self._times_parsed[name] += len(track) > _FRAMES_WORTH_PAGING
        return track.with_tables(self._page_out) if self._times_parsed[name] > 1 else track

    def lengths(self, span: Span) -> Sequence[int]:
        """From the metadata. Where that is in doubt or the files are few, they are asked."""
        entries = self._splits[span.split][span.start : span.stop]
        total = sum(entry.length for entries in self._splits.values() for entry in entries)
        if total != self._info.get("total_frames") or len({entry.data for entry in entries}) <= _FILES_TO_COUNT:
            return list(self.folder.each(self._count_rows, entries))
        return [entry.kept_length for entry in entries]

    def stated_length(self, split: str, index: int) -> int:
        return self._splits[split][index].kept_length

    def listings(self, split: str) -> Sequence[Listing] | None:
        stated = [(entry.kept_length, entry.line.get("tasks")) for entry in self._splits[split]]
        if not all(isinstance(tasks, list) for _, tasks in stated):
            return None
        return [Listing(n, [*{unescaped(str(task)): 0 for task in tasks or ()}]) for n, tasks in stated]

    def _count_rows(self, entry: EpisodeEntry) -> int:
        with suppress(DataError):  # Whoever reads the episode will be told.
            return len(self._find_rows(entry)[1] if entry.kept is None else entry.kept)
        return entry.length

    def files_of(self, span: Span, shard: Shard) -> Iterator[tuple[str, int | None]]:
        for index in range(span.start, span.stop):
            yield from ((name, index) for name in locating.files_of(self._splits[span.split][index]))

    def close(self) -> None:
        self._decoders.close()
        self._rows.close()
        self._tracks.clear()
        self._times_parsed.clear()
        self._page_out = Pager()

    def _find_rows(self, entry: EpisodeEntry) -> tuple[RowFile, range]:
        file = self._rows.file(entry.data)
        if self._is_v3 and entry.number not in file.episodes and entry.number in self._holders:
            warn(f"the table of episodes of {self.name} names wrong data files. The files are searched.")
            file = self._rows.file(self._holders[entry.number])
        elif not self._is_v3 and file.length != entry.length:
            file = self._own_file(entry, file)
        rows = file.episodes.get(entry.number, range(0)) if self._is_v3 else range(file.length)
        if rows is None or (entry.length and not rows and self._is_v3):
            raise DataError(f"its rows are {'scattered' if rows is None else 'missing'}. {RESTORE}")
        if file.is_recovered and rows.stop == file.length and len(rows) < entry.length:
            raise DataError(f"the file is cut short after {len(rows)} of its {entry.length} rows. {RESTORE}")
        return file, rows

    def _own_file(self, entry: EpisodeEntry, file: RowFile) -> RowFile:
        """In v2, a file whose rows have the number and the length of another episode holds that episode."""
        numbers = [*file.episodes] if "episode_index" in file.columns else []
        owner = self._by_number.get(numbers[0]) if len(numbers) == 1 else None
        if owner is None or owner.length != file.length:
            return file
        other = self._rows.file(owner.data)
        if other.episodes != {entry.number: range(entry.length)}:
            raise DataError(f"the file holds the rows of episode {owner.number}. {RESTORE}", cause="mismatch")
        warn(
            f"{' and '.join(sorted([file.name, other.name]))} are swapped. Each episode gets its own rows.",
            cause="mismatch",
        )
        return other

    @functools.cached_property
    def _holders(self) -> dict[int, str]:
        return self._rows.holders()

    @functools.cached_property
    def _by_number(self) -> dict[int, EpisodeEntry]:
        return {entry.number: entry for entry in self._inventory.entries}

    def _drop_rows_without_frames(self) -> None:
        """It takes the index of every video, and is done now so that the episodes' lengths are known."""

        def drop(place: tuple[str, int]) -> int:
            with suppress(DataError):  # Whoever reads the episode will be told.
                episode = self._open(*place)
                videos = [column.video for column in episode.columns.values() if isinstance(column, VideoColumn)]
                has_frames = np.all([video.find()[1] != NONE for video in videos], axis=0)
                if not has_frames.all():
                    self._splits[place[0]][place[1]].kept = np.flatnonzero(has_frames)
                    return int((~has_frames).sum())
            return 0

        places = [(split, index) for split, entries in self._splits.items() for index in range(len(entries))]
        counts = zip(places, self.folder.each(drop, places), strict=True)
        if dropped := [(self._splits[split][index], count) for (split, index), count in counts if count]:
            what = f"the rows of episode {listing((entry.number for entry, _ in dropped), 5)} that have no frame."
            if any(entry.kept is not None and np.diff(entry.kept).max(initial=1) > 1 for entry, _ in dropped):
                what += " Some lay between others, so the rest are not evenly spaced in time."
            self._inventory.leave_out(what, 0, sum(count for _, count in dropped), cause=None)

    def _read_camera_stats(self, table: str) -> dict[tuple[int, str], Json]:
        return metadata.read_camera_stats(self.folder / table, list(self._codes))

    def episode(self, split: str, index: int) -> Episode:
        episode, entry = self._open(split, index), self._splits[split][index]
        with located(**episode.place):
            is_sound = self._checked.get((split, index)) or self._check(episode, entry, index)
            self._name_what_is_not_read(self._find_rows(entry)[0])
        self._checked[split, index] = is_sound
        return episode if entry.kept is None else episode.take(entry.kept)

    def _check(self, episode: Episode, entry: EpisodeEntry, index: int) -> bool:
        """Warns of each fault, and returns whether there is none."""
        is_sound = True
        for fault in bookkeeping.faults_of_rows(episode, entry):
            warn(f"episode {index} of {self.name} {fault}.", cause="mismatch", episode=index)
            is_sound = False
        for fault in bookkeeping.faults_of_tasks(episode, entry, self._tasks):
            warn(f"episode {index} of {self.name} {fault}.", episode=index)
            is_sound = False
        return is_sound

    def _name_what_is_not_read(self, file: RowFile) -> None:
        """What opening cannot see without a pass over all data files."""
        if file.is_accounted_for:
            return
        file.is_accounted_for = True
        if columns := sorted(
            key for key in file.columns - self._described.columns if not key.startswith(layout.PANDAS_INDEX)
        ):
            what = f"the column {listing(map(repr, columns))}, which only some data files have"
            warn(f"left out: {what}, such as {file.name}.", cause="mismatch")
        is_searched = not self._is_v3 or file.name in self._inventory.searched
        if not is_searched and (numbers := [number for number in file.episodes if number not in self._by_number]):
            what = f"episode {listing(numbers, 5)} in {file.name}, which the list of episodes omits"
            warn(f"left out: {what}.", cause="mismatch")

    def seek(self, split: str, index: int) -> Episode:
        """Its video can be read without touching its data file, which in a large dataset is rarely at hand."""
        entry = self._splits[split][index]
        if not entry.videos or not self._is_v3:
            return self._seek_rows(split, index)
        if self._row_counts.get(entry.number) != entry.length or entry.kept is not None:
            episode, file = self._seek_rows(split, index), self._find_rows(entry)[0]
            if not file.is_recovered:
                self._row_counts.update((number, len(rows)) for number, rows in file.episodes.items() if rows)
            return episode
        place = {"file": self.folder / entry.data, "split": split, "episode": index}
        with_rows = functools.cache(functools.partial(self._seek_rows, split, index))
        columns = {
            key: VideoColumn(self._video(entry, field, entry.length, place))
            if key in entry.videos
            else DeferredColumn(field, with_rows)
            for key, field in self.schema.items()
        }
        return Episode(self.schema, columns, entry.length, place)

    def _seek_rows(self, split: str, index: int) -> Episode:
        if (split, index) not in self._checked:
            return self.episode(split, index)
        episode, kept = self._open(split, index), self._splits[split][index].kept
        return episode if kept is None else episode.take(kept)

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
                elif key in entry.stills:
                    if len(entry.stills[key]) != len(rows):
                        raise DataError(f"images/ has {entry.length} frames of {key!r} for {len(rows)} rows. {RESTORE}")
                    columns[key] = StillsColumn(field, entry.stills[key], self.folder)
                elif not field.per_episode:
                    stored = RowColumn(field, rows, self._rows, file)
                    columns[key] = ImageColumn(stored, self.folder) if field.encoding else stored
            if layout.TASK in columns and layout.TASK not in self._described.columns:
                columns[layout.TASK] = TaskColumn(
                    columns["task_index"], len(rows), self._tasks, entry.line.get("tasks")
                )
            for name, field in self._described.of_episodes.items():
                with located(field=field.key):
                    value = box([element_of(features.episode_value(entry.line.get(name), field), field)])
                stacked = None if field.is_ragged else dense(value, field)
                columns[field.key] = ArrayColumn(value if stacked is None else stacked, is_constant=True)
        length = len(rows) if entry.kept is None else len(entry.kept)
        native = {"tasks": self._tasks.texts, "listed": entry.line.get("tasks"), "length": length}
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
        if length != entry.length:
            span = span._replace(file=span.file._replace(rows=span.file.rows + length - entry.length))
        return EpisodeVideo(
            field,
            span,
            length,
            {**place, "file": self.folder / span.file.name, "field": field.key},
            self._track,
            read_timestamps,
            lambda: self._camera_stats(entry.stats_file).get((entry.number, field.key)) if entry.is_listed else None,
            self._decoders,
            self._codes[field.key],
            self._info["fps"],
            self.options.get("missing_frames"),
        )


def read_splits(location: Location, options: Mapping[str, str]) -> Combined:
    """A folder with one dataset for each split."""
    parts = {name: Dataset(LeRobotReader(location / name, options)) for name in layout.split_folders(location)}
    return beside_each_other(location, parts)
