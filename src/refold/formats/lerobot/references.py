"""All in a LeRobot source that refers to its frames, tasks or cameras, as the writer meets it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from refold.data.column import Column, each_array
from refold.data.episode import Episode
from refold.data.values import Array
from refold.errors import listing
from refold.formats.base import EpisodeSurvey, Output
from refold.formats.following import SourceFrames, pixel_map, source_frames, successor
from refold.formats.lerobot import side_tables
from refold.formats.lerobot.columns import RowColumn
from refold.formats.lerobot.features import notes_of
from refold.formats.lerobot.language import CameraChange, Changes, LanguageColumn
from refold.formats.lerobot.language_types import as_type, common_type, data_schemas
from refold.formats.lerobot.layout import INFO_FILE, TASK
from refold.formats.lerobot.side_files import side_files
from refold.formats.lerobot.side_tables import PROPORTIONS_FILE, SUBTASK_INDEX, SUBTASKS_FILE, Placed, Subtasks
from refold.formats.subtask_ranges import numbers_of, value_of
from refold.storage import Location

LANGUAGE_KEYS = ("language_persistent", "language_events")


class References:
    """`follow` and `survey` see each episode. What `survey` returns is all that `write` needs of it."""

    def __init__(self, output: Output, stored_keys: Mapping[str, str]) -> None:
        """`stored_keys` has LeRobot's key for each of the output's."""
        self._output, self._stored_keys = output, stored_keys
        self._sources = output.source.reader.sources
        self.losses: list[str] = []
        self.language = {
            new: key
            for key, field in output.source.schema.items()
            if field.dtype == "opaque"
            if key in LANGUAGE_KEYS or notes_of(field).get("feature", {}).get("dtype") == "language"
            if (new := self._successor(key))
        }
        """The source's key for each of the output's."""
        self.files: dict[str, dict[int, Location]] = {}
        """The side files that it writes, each with the sources that have it."""
        self._scores: dict[str, Any] = {}
        for number, reader in enumerate(self._sources):
            for name in side_files(reader):
                if (schema := side_tables.scores_schema(reader, name)) is not None:
                    if not side_tables.are_same_score(self._scores.setdefault(name, schema), schema):
                        self.losses.append(f"{name} of {reader.name}, whose columns or `info` differ from the first's")
                        continue
                elif self._range_keys(name):
                    side_tables.names_in_proportions(reader.locate(name))  # A bad file is told before any work.
                elif name != SUBTASKS_FILE:
                    continue
                self.files.setdefault(name, {})[number] = reader.locate(name)
        tables = self.files.get(SUBTASKS_FILE, {})
        is_merged = len(self._sources) > 1 and len(tables) > 0
        self._subtasks = Subtasks(tables) if is_merged else None
        self.notes = []
        if self._scores and self._successor(TASK) in output.computed:
            self.notes.append(
                f"{listing(self._scores)}: scored before the task was changed. Score again if it matters."
            )
        self.is_needed = bool(self.language or self.files)

    def _successor(self, key: str) -> str | None:
        new = successor(self._output, key) if key in self._output.source.schema else None
        return new if new in self._stored_keys else None

    def _range_keys(self, name: str) -> list[str]:
        """For a file of proportions: the output's keys of the subtasks' names, starts and ends."""
        match = PROPORTIONS_FILE.fullmatch(name)
        prefixes = [f"{match[1]}_", *[""] * (match[1] == "sparse")] if match else []
        for prefix, unit in ((prefix, unit) for prefix in prefixes for unit in ("times", "frames")):
            keys = [
                self._successor(f"episode/{prefix}subtask_{end}") for end in ("names", f"start_{unit}", f"end_{unit}")
            ]
            if all(keys):
                return list(map(str, keys))
        return []

    def _source_of(self, episode: Episode) -> int:
        if len(self._sources) == 1:
            return 0
        file = episode.place.get("file")
        holders = [n for n, reader in enumerate(self._sources) if file is not None and reader.folder.contains(file)]
        return max(holders, key=lambda n: len(str(self._sources[n].folder)), default=-1)

    def completed(self, episode: Episode) -> Episode:
        """With language columns of one type for the whole output, which are empty if its source has none."""
        if not self.language:
            return episode
        columns = dict(episode.columns)
        for key, kind in self._types.items():
            columns[key] = as_type(columns.get(key), episode.schema[key], len(episode), kind)
        return episode.with_columns(columns)

    @cached_property
    def _types(self) -> dict[str, Any]:
        schemas = [schema for reader in self._sources if reader.format == "lerobot" for schema in data_schemas(reader)]
        return {
            new: common_type([schema.field(key).type for schema in schemas if key in schema.names])
            for new, key in self.language.items()
        }

    def follow(self, episode: Episode, tasks: Sequence[str]) -> dict[str, Column]:
        """The columns that differ from what the steps made, under LeRobot's keys."""
        followed: dict[str, Column] = {}
        if self.language and not (changes := self._changes(episode, tasks)).is_none:
            for new, key in self.language.items():
                if isinstance(stored := source_frames(episode).episode.columns.get(key), RowColumn):
                    typed = as_type(stored, episode.schema[new], len(changes.old_times), self._types[new])
                    followed[new] = LanguageColumn(episode.schema[new], typed, changes)
        if self._subtasks and (numbered := self._successor(SUBTASK_INDEX)):
            renumber = partial(self._subtasks.renumbered, self._source_of(episode))
            followed[numbered] = each_array(episode.columns[numbered], renumber)
        return {self._stored_keys[key]: column for key, column in followed.items()}

    def _changes(self, episode: Episode, tasks: Sequence[str]) -> Changes:
        source, kept = source_frames(episode)
        before, after = self._output.source.schema.fps or 1, self._output.schema.fps or 1
        times = _numbers(source, "timestamp")
        old_times = (np.arange(len(source)) / before if times is None else times).astype(np.float32)
        new_times = (np.arange(len(kept)) / after).astype(np.float32)
        has_new_task = not self._output.is_copy and TASK in source and source.read([TASK], kept)[TASK].tolist() != tasks
        cameras = {key: change for key, change in self._cameras(episode) if change != CameraChange(key)}
        return Changes(kept, math.ceil(before / after - 0.01), old_times, new_times, cameras, has_new_task)

    def _cameras(self, episode: Episode) -> Iterator[tuple[str, CameraChange]]:
        for key, field in self._output.source.schema.items():
            if not field.is_picture:
                continue
            if (new := self._successor(key)) is None:
                yield key, CameraChange(None)
                continue
            warp, is_known = pixel_map(episode.columns[new])
            is_known &= warp is not None or new not in self._output.computed
            before, after = field.size, episode.schema[new].size
            is_lost = (before or warp.before, after) != (warp.before, warp.after) if warp else before != after
            warp = None if warp and warp.is_identity else warp
            yield key, CameraChange(self._stored_keys[new], warp, is_known, is_lost and not is_known)

    def survey(self, episode: Episode, converted: Episode) -> EpisodeSurvey:
        columns = [column for column in converted.columns.values() if isinstance(column, LanguageColumn)]
        facts: dict[str, Any] = {name: _durations(episode, *k) for name in self.files if (k := self._range_keys(name))}
        if facts or self._scores:
            facts["placed"] = self._placed(source_frames(episode))
        notes = [note for column in columns for note in column.notes]
        return EpisodeSurvey(facts, notes, [loss for column in columns for loss in column.losses])

    def _placed(self, source: SourceFrames) -> Placed:
        episode, frames = source.episode, source.numbers()
        numbers, indices = _numbers(episode, "episode_index"), _numbers(episode, "index")
        number = episode.place["episode"] if numbers is None else numbers[0]
        first_index = None if indices is None else int(indices[source.kept[0]] - frames[0])
        return Placed(self._source_of(episode), int(number), first_index, side_tables.as_runs(frames))

    def write(self, folder: Location, surveyed: Sequence[Mapping[str, Any]]) -> list[str]:
        """The side files of one split, given the facts of its episodes."""
        episodes = [Placed(*facts["placed"]) for facts in surveyed if "placed" in facts]
        is_whole = bool(episodes) and len(self._sources) == 1 and self._are_in_place(episodes)
        for name, files in self.files.items():
            if name == SUBTASKS_FILE and self._subtasks:
                self._subtasks.write(folder / name)
            elif name == SUBTASKS_FILE or is_whole:
                files[0].copy_to(folder / name)
            elif name in self._scores:
                side_tables.write_scores(folder / name, files, self._scores[name], episodes)
            else:
                side_tables.write_proportions(folder / name, [*files.values()], [facts[name] for facts in surveyed])
        return list(self.files)

    def _are_in_place(self, episodes: Sequence[Placed]) -> bool:
        """Whether they are all of the source's, with the numbers that they had."""
        start = 0
        for number, episode in enumerate(episodes):
            frames = episode.frames
            if (episode.episode, episode.first_index or 0, frames[-1] + 1) != (number, start, len(frames)):
                return False
            start += len(frames)
        info = (self._sources[0].folder / INFO_FILE).read_json()
        return (len(episodes), start) == (info.get("total_episodes"), info.get("total_frames"))


def _numbers(episode: Episode, key: str) -> Array | None:
    field = episode.schema.get(key)
    if field is None or not field.is_numeric or field.shape:
        return None
    values = episode.read([key], np.arange(len(episode)))[key]
    return None if values.dtype == object else values


def _durations(episode: Episode, names: str, starts: str, ends: str) -> dict[str, float]:
    listed, first, last = value_of(episode, names), numbers_of(episode, starts), numbers_of(episode, ends)
    if listed is None or first is None or last is None:
        return {}
    durations: dict[str, float] = {}
    for name, start, end in zip(listed, first.tolist(), last.tolist(), strict=False):
        durations[name] = durations.get(name, 0) + max(0, end - start)
    return durations
