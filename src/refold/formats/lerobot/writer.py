"""Write LeRobot. The survey numbers every episode, row and file, so that each task can write its own."""

from __future__ import annotations

import glob
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice, starmap
from typing import Any, ClassVar

import numpy as np

from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.values import resolve
from refold.engines.tasks import Task
from refold.errors import DataError, UsageError, listing, warn
from refold.formats.base import EpisodeSurvey, Finished, KeptEpisode, Output, ParallelMap, Sink, Writer, Written
from refold.formats.lerobot import episode_values, layout, stats
from refold.formats.lerobot.cameras import Camera
from refold.formats.lerobot.convert import is_only_copied, is_picture, to_lerobot
from refold.formats.lerobot.declare import features_of, plain_rate, statistics_divisor
from refold.formats.lerobot.features import notes_of
from refold.formats.lerobot.footage import Entry, Footage, Slot, Stretch, allot
from refold.formats.lerobot.layout import TASK
from refold.formats.lerobot.modality_output import carry_modality, is_made, make_modality
from refold.formats.lerobot.references import LANGUAGE_KEYS, References
from refold.formats.lerobot.side_files import choose_side_files, differences_of_sources, further_info
from refold.formats.lerobot.sink import Placement, Target, TaskSink
from refold.formats.lerobot.table import column_fields, has_statistics
from refold.formats.lerobot.versions import V3, V21, Version
from refold.formats.provenance import PROVENANCE_FILE
from refold.media.video import is_video
from refold.media.video.column import VideoColumn

_TIME_TOLERANCE = 1e-4
_SAMPLED_EPISODES = 16
_SAMPLED_FRAMES = 32
_ENCODED_AGAIN = {
    "lossless": "without loss, so those frames take many times the room. An `encode` step with a `crf` makes it small",
    "encode": "with some loss",
}


class _Totals:
    """What the survey found in one split."""

    def __init__(self) -> None:
        self.episodes = self.frames = 0
        self.tasks: list[int] = []
        """The numbers of those that keep any episode."""
        self.texts: dict[str, None] = {}
        self.copied_cameras: set[str] = set()
        self.references: list[Any] = []
        self.uncut_cameras: set[str] = set()
        """Those of which some episode cannot be copied on its own."""
        self.types: set[tuple[str, str]] = set()

    def add(self, task: int, episodes: Sequence[KeptEpisode]) -> None:
        if episodes:
            self.tasks.append(task)
        for episode in episodes:
            self.episodes, self.frames = self.episodes + 1, self.frames + episode.length
            self.texts.update(dict.fromkeys(episode.facts["tasks"]))
            self.references += filter(None, [episode.facts["references"]])
            self.types.update(episode.facts["types"].items())
            for key, (method, _, stretch) in episode.facts["videos"].items():
                self.copied_cameras.update([key] * (method != "encode"))
                self.uncut_cameras.update([key] * (bool(stretch) and method != "copy"))


class LeRobotWriter(Writer):
    OPTIONS = ("images",)
    RECOMPUTED_KEYS = tuple(layout.BOOKKEEPING)
    OPTIONAL_KEYS = LANGUAGE_KEYS
    NEEDS_SURVEY = True
    VERSION: ClassVar[type[Version]] = V3

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        if not output.schema.fps:
            raise UsageError("LeRobot needs a frame rate, and the source records none. State it with --fps.")
        self.fps = output.schema.fps
        self._conversion = conversion = to_lerobot(output, self.VERSION is V3)
        schema = conversion.schema()
        self.losses, self.stored, self.remembered = conversion.losses, conversion.stored(), conversion.remembered
        annotations = (field for field in schema.values() if notes_of(field).get("is_annotation"))
        self._annotations = [field for field in annotations if field.names or field.dtype == "string"]
        numbered = (field.replace(kind="array", dtype="int64", names=None) for field in self._annotations)
        self.schema = schema = schema.with_fields(numbered)
        self.version = self.VERSION(schema)
        self.pictures = [field for field in schema.values() if is_picture(field)]
        self.cameras = {
            new: Camera(schema[new], self.fps, is_changed=old in output.computed or not self._is_stored_video(old))
            for old, new in conversion.keys.items()
            if is_video(schema[new])
        }
        self._source: Mapping[str, Any] = output.source.native.get("lerobot", {})
        self._modality, gone = self._choose_modality()
        self._references = references = References(output, conversion.keys)
        self.needs_source_frames, self.followed = references.is_needed, references.language
        conversion.losses += references.losses
        self._side_files, of_side_files = choose_side_files(output, references.files)
        notes = [*conversion.notes, *references.notes, *of_side_files]
        if gone:
            notes.append(f"modality.json loses {listing(gone)}, whose fields are gone or changed.")
        stored = (*self.pictures, *filter(has_statistics, column_fields(schema)))
        if misleading := [field.key for field in stored if not stats.suits_lerobot(field)]:
            notes.append(
                f'lerobot takes any key with "image" in it for an RGB or depth camera, so its merge refuses the '
                f"statistics of {listing(misleading)}. `rename` avoids that."
            )
        for difference, changes_meaning in differences_of_sources(output, references.files):
            (conversion.losses if changes_meaning else notes).append(difference)
        self.notes = notes
        splits = output.source.splits
        self._roots = {split: f"{split}/" if len(splits) > 1 else "" for split in splits}
        self.manifest = layout.SPLITS_FILE if len(splits) > 1 else layout.INFO_FILE
        own = ["data/chunk-*.parquet", "videos/*.mp4", layout.INFO_FILE, layout.STATS_FILE, layout.MODALITY_FILE]
        own += [*self.VERSION.PATTERNS, *map(glob.escape, self._side_files), *[PROVENANCE_FILE] * (len(splits) > 1)]
        own += map(glob.escape, references.files)
        self.patterns = [self.manifest, *(glob.escape(root) + name for root in self._roots.values() for name in own)]
        self._task_numbers: dict[str, dict[str, int]] = {}
        self._totals: dict[str, _Totals] = {}

    def _choose_modality(self) -> tuple[Mapping[str, Any], list[str]]:
        """A file that says no more than the fields do is made anew, so that it follows every step."""
        stated = self._source.get("modality", {})
        if stated and not is_made(stated, self.output.source.reader.sources[0].schema):
            return carry_modality(stated, self.output.source.schema, self.schema)
        return make_modality(self.schema) if stated or self.VERSION is V21 else {}, []

    def _is_stored_video(self, key: str) -> bool:
        """Whether the source has it as such video already, so that its size is known to be possible."""
        source = self.output.source.schema.get(key)
        return source is not None and is_video(source) and source.encoding == self.output.schema[key].encoding

    def recorded_schema(self) -> Schema:
        recorded = self._conversion.recorded()
        numbered = {"kind": "category", "dtype": "int64", "names": None}
        return recorded.with_fields(recorded[field.key].replace(**numbered) for field in self._annotations)

    def converted(self, source: Episode) -> tuple[Episode, dict[str, list[str]]]:
        """The episode under LeRobot's keys, and for the task and each annotation, the text of every frame."""
        source = self._references.completed(source)
        episode = source.with_columns(self._conversion.columns(source), self.schema)
        frames = np.arange(len(episode))
        values = episode.read([TASK, *(field.key for field in self._annotations)], frames)
        tasks = values[TASK].tolist()
        if None in tasks:
            raise DataError("some frames have no task. Give them one with `set_task`.")
        texts = {TASK: tasks}
        for field in self._annotations:
            texts[field.key] = field.class_names(values[field.key]) if field.names else values[field.key].tolist()
            if "task_index" in source.columns and (listed := source.native.get("lerobot", {}).get("tasks")):
                # GR00T trains on the annotation, so one that repeated the task follows it to its new text.
                was = (listed.get(number) for number in source.read(["task_index"], frames)["task_index"].tolist())
                pairs = zip(texts[field.key], was, tasks, strict=True)
                texts[field.key] = [task if text == old else text for text, old, task in pairs]
        return episode.with_columns({**episode.columns, **self._references.follow(source, tasks)}), texts

    def survey(self, source: Episode, thorough: bool) -> EpisodeSurvey:
        if not len(source):
            return EpisodeSurvey(losses=["LeRobot has no episode without frames"], is_held=False)
        episode, texts = self.converted(source)
        notes, videos = list(self._timestamp_notes(source)), {}
        losses = list(self._conversion.undeclared(source))
        for key, camera in self.cameras.items():
            (videos[key], reason), column = camera.survey(episode), episode.columns[key]
            if reason:
                camera.check_size()
                notes.append(f"{key!r} is encoded again, with some loss, since {reason}.")
            if isinstance(column, VideoColumn) and column.video.find()[0].has_audio:
                losses.append(f"the sound in the video of {key!r}")
            if thorough and videos[key].method == "copy" and (clip := camera.clip(episode, 0, len(episode))):
                deque(clip.blocks(), maxlen=0)  # Reading checks the packets.
        if thorough:
            self._read_everything(episode)
        # An episode may list texts that no frame has, such as paraphrases. They hold while it is whole.
        stored = source.native.get("lerobot", {})
        is_whole = stored.get("length") == len(source) and TASK in source and TASK not in self.output.computed
        listed = stored["listed"] if is_whole and isinstance(stored["listed"], list) else ()
        used = list({text: None for own in (*texts.values(), listed) for text in own if isinstance(text, str)})
        types = episode_values.types_in(episode) if self.VERSION is V3 else {}
        followed = self._references.survey(source, episode)
        facts = {"tasks": used, "videos": videos, "types": types, "references": followed.facts}
        return EpisodeSurvey(facts, [*notes, *followed.notes], [*losses, *followed.losses])

    def _timestamp_notes(self, source: Episode) -> Iterator[str]:
        field = source.schema.get("timestamp")
        if field is not None and field.key not in self._conversion.keys and field.is_numeric and not field.shape:
            frames = np.arange(len(source))
            stored = source.read([field.key], frames)[field.key].astype(np.float64)
            if not (np.abs(stored - frames / self.fps) <= _TIME_TOLERANCE + stored * 1e-7).all():
                yield (
                    "'timestamp' becomes the frame's number over the rate, by which lerobot finds it. "
                    "To keep the recorded times too, add -t 'rename: {timestamp: recorded_time}'."
                )

    def _read_everything(self, episode: Episode) -> None:
        for camera in self.cameras.values():
            for _, picture in camera.pictures(episode, np.arange(len(episode))):
                resolve(picture)
        for field in column_fields(self.schema):
            for frames in episode.chunks([field.key]) if not is_only_copied(field) else ():
                values = episode.read([field.key], frames)[field.key]
                cells = [resolve(cell) for cell in values] if values.dtype == object else ()
                if field.shape and not is_picture(field) and any(cell is None for cell in cells):
                    raise DataError("some frames have no value, and LeRobot needs one.", field=field.key)
        for key in (key for key, field in self.schema.items() if field.per_episode):
            episode.read_once(key)

    def arrange(self, seen: Sequence[Sequence[KeptEpisode]]) -> Iterator[Placement]:
        for split, root in self._roots.items():
            numbers = [task.number for task in self.output.tasks if task.span.split == split]
            self._totals[split] = totals = _Totals()
            for number in numbers:
                totals.add(number, seen[number])
            # Texts keep the source's order. A plain copy keeps the unused too, and with them every number.
            listed = [text for text in self._source.get("tasks", ()) if text in totals.texts or self.output.is_copy]
            self._task_numbers[root] = {text: n for n, text in enumerate(dict.fromkeys([*listed, *totals.texts]))}
            for key in filter(totals.uncut_cameras.__contains__, self.cameras):
                self._announce_encoding(split, key, seen)
        types = self._episode_types()
        placements = {split: self._place(split, seen, types) for split in self._roots}
        return (next(placements[task.span.split]) for task in self.output.tasks)

    def _episode_types(self) -> dict[str, str]:
        found: dict[str, list[str]] = {}
        for key, kind in sorted(pair for totals in self._totals.values() for pair in totals.types):
            found.setdefault(key, []).append(kind)
        common = {key: own for key, kinds in found.items() if (own := episode_values.common_type(kinds))}
        return common | episode_values.stated_types(self.output) if self.VERSION is V3 else {}

    def _episodes(self, split: str, seen: Sequence[Sequence[KeptEpisode]]) -> Iterator[tuple[int, KeptEpisode]]:
        return ((task, episode) for task in self._totals[split].tasks for episode in seen[task])

    def _slots(self, split: str, key: str, seen: Sequence[Sequence[KeptEpisode]]) -> Iterator[Slot]:
        def entry(task: int, episode: KeptEpisode) -> Entry:
            method, signature, stretch = episode.facts["videos"][key]  # They have been through JSON.
            return Entry(task, episode.length, Footage(method, signature, stretch and Stretch(*stretch)))

        return allot(starmap(entry, self._episodes(split, seen)), shares_files=self.VERSION is V3)

    def _announce_encoding(self, split: str, key: str, seen: Sequence[Sequence[KeptEpisode]]) -> None:
        """Only now is it known which episodes cannot be copied along with their neighbours."""
        positions: dict[str, list[int]] = {}
        for (_, episode), slot in zip(self._episodes(split, seen), self._slots(split, key, seen), strict=True):
            if episode.facts["videos"][key][-1]:
                positions.setdefault(slot.method, []).append(episode.position)
        if "copy" in positions:
            self._totals[split].copied_cameras.add(key)
        if "encode" in positions:
            self.cameras[key].check_size()
        for method, effect in _ENCODED_AGAIN.items():
            if own := positions.get(method):
                place = f"split {split!r}, episode{'s' * (len(own) > 1)} {listing(own, 8)}"
                warn(f"{place}: {key!r} is encoded again where its cut does not fall on key frames, {effect}.")

    def _place(
        self, split: str, seen: Sequence[Sequence[KeptEpisode]], types: Mapping[str, str]
    ) -> Iterator[Placement]:
        root, total = self._roots[split], self._totals[split].episodes
        slots = {key: self._slots(split, key, seen) for key in self.cameras}
        every = 1 << (total // _SAMPLED_EPISODES).bit_length()
        sampled_frames = _SAMPLED_FRAMES // min(1 << total.bit_length(), _SAMPLED_EPISODES)
        first_episode = first_index = file = 0
        for episodes in (seen[task.number] for task in self.output.tasks if task.span.split == split):
            videos = {key: list(islice(own, len(episodes))) for key, own in slots.items()}
            texts = {text: self._task_numbers[root][text] for episode in episodes for text in episode.facts["tasks"]}
            numbers = first_episode, first_index, file
            yield Placement(root, episodes, *numbers, videos, texts, every, sampled_frames, types)
            first_episode, file = first_episode + len(episodes), file + bool(episodes)
            first_index += sum(episode.length for episode in episodes)

    @contextmanager
    def open(self, task: Task, parallel_map: ParallelMap, arrangement: Any) -> Iterator[Sink]:
        folder = self.output.folder
        target = Target(folder, self.schema, self.fps, self.version, self.cameras, self.pictures, self.converted)
        with ExitStack() as stack:
            yield TaskSink(target, Placement(*arrangement), parallel_map, stack)

    def _filled_splits(self) -> Iterator[tuple[str, _Totals]]:
        return ((split, totals) for split, totals in self._totals.items() if totals.episodes)

    def gather(self, written: Sequence[Written], parallel_map: ParallelMap) -> None:
        numeric = list(filter(has_statistics, column_fields(self.schema)))
        for split, totals in self._filled_splits():
            root = self._roots[split]
            names = (name for number in totals.tasks for name in written[number].files)
            data = [self.output.folder / name for name in names if name.startswith(f"{root}data/")]
            pooled = stats.pool_numbers(data, numeric, totals.frames, parallel_map)
            for field in self.pictures:
                tallies = (written[number].facts[field.key] for number in totals.tasks)
                pooled[field.key] = stats.PixelTally(field, statistics_divisor(field), tallies).result()
            (self.output.folder / root / layout.STATS_FILE).write_json(pooled)

    def finish(self, written: Sequence[Written]) -> Finished:
        files, infos = [], {}
        for split, totals in self._filled_splits():
            root = self._roots[split]
            files += [root + name for name in self._finish_split(root, map(written.__getitem__, totals.tasks))]
            files += [root + name for name in self._references.write(self.output.folder / root, totals.references)]
            infos[split] = json.dumps(self._info(split, totals), indent=4).encode() + b"\n"
        if self.manifest == layout.INFO_FILE:
            return Finished(next(iter(infos.values())), files)
        for split, info in infos.items():
            files.append(self._roots[split] + layout.INFO_FILE)
            (self.output.folder / files[-1]).write(info)
        manifest = json.dumps({"format": "lerobot", "version": layout.SPLITS_VERSION, "splits": list(infos)})
        return Finished(manifest.encode() + b"\n", files, dict.fromkeys(infos, layout.INFO_FILE))

    def _finish_split(self, root: str, written: Iterable[Written]) -> list[str]:
        folder = self.output.folder / root
        names = [name.removeprefix(root) for task in written for name in task.files]
        files = [*self.version.finish(folder, names, list(self._task_numbers[root])), layout.STATS_FILE]
        if self._modality:
            (folder / layout.MODALITY_FILE).write_json(self._modality)
            files.append(layout.MODALITY_FILE)
        for name in self._side_files:
            self.output.source.reader.sources[0].locate(name).copy_to(folder / name)
        return [*files, *self._side_files]

    def _info(self, split: str, totals: _Totals) -> dict[str, Any]:
        about = self._source.get("info", {})
        copied = {key: key in totals.copied_cameras for key in self.cameras}
        return {
            "codebase_version": self.VERSION.NAME,
            "robot_type": about.get("robot_type"),
            "total_episodes": totals.episodes,
            "total_frames": totals.frames,
            "total_tasks": len(self._task_numbers[self._roots[split]]),
            "chunks_size": layout.CHUNK,
            **self.version.more_info(totals.episodes, len(self.cameras)),
            "fps": plain_rate(self.fps),
            "splits": {split: f"0:{totals.episodes}"},
            "data_path": self.VERSION.DATA,
            "video_path": self.VERSION.VIDEO if self.cameras else None,
            "features": features_of(self.schema, copied, self.VERSION is V3),
            **further_info(self.output),
        }


class LeRobotV21Writer(LeRobotWriter):
    VERSION = V21
