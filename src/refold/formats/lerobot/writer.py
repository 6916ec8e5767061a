"""Write LeRobot. The survey numbers every episode, row and file, so that each task can write its own."""

from __future__ import annotations

import glob
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.values import resolve
from refold.engines.tasks import Task
from refold.errors import DataError, UsageError, listing
from refold.formats.base import EpisodeSurvey, Finished, KeptEpisode, Output, ParallelMap, Sink, Writer, Written
from refold.formats.lerobot import layout, stats
from refold.formats.lerobot.cameras import Camera
from refold.formats.lerobot.columns import VideoColumn
from refold.formats.lerobot.convert import is_only_copied, is_picture, to_lerobot
from refold.formats.lerobot.declare import carry_modality, features_of, plain_rate
from refold.formats.lerobot.features import notes_of
from refold.formats.lerobot.layout import TASK
from refold.formats.lerobot.references import LANGUAGE_KEYS, References
from refold.formats.lerobot.side_files import choose_side_files, differences_of_sources, further_info
from refold.formats.lerobot.sink import Placement, Target, TaskSink
from refold.formats.lerobot.table import column_fields, has_statistics
from refold.formats.lerobot.versions import V3, V21, Version
from refold.formats.provenance import PROVENANCE_FILE
from refold.media.video import is_video
from refold.media.video.clips import Clip

_TIME_TOLERANCE = 1e-4
_SAMPLED_EPISODES = 16
_SAMPLED_FRAMES = 32


class _Totals:
    """What the survey found in one split."""

    def __init__(self) -> None:
        self.episodes = self.frames = 0
        self.tasks: list[int] = []
        """The numbers of those that keep any episode."""
        self.texts: dict[str, None] = {}
        self.copied_cameras: set[str] = set()
        self.references: list[Any] = []

    def add(self, task: int, episodes: Sequence[KeptEpisode]) -> None:
        if episodes:
            self.tasks.append(task)
        for episode in episodes:
            self.episodes, self.frames = self.episodes + 1, self.frames + episode.length
            self.texts.update(dict.fromkeys(episode.facts["tasks"]))
            self.references += filter(None, [episode.facts["references"]])
            self.copied_cameras.update(key for key, signature in episode.facts["videos"].items() if signature)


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
        self._modality, gone = carry_modality(self._source.get("modality", {}), output.source.schema, schema)
        self._references = references = References(output, conversion.keys)
        self.needs_source_frames, self.followed = references.is_needed, references.language
        conversion.losses += references.losses
        self._side_files, of_side_files = choose_side_files(output, references.files)
        notes = [*conversion.notes, *references.notes, *of_side_files]
        if gone:
            notes.append(f"modality.json loses {listing(gone)}, whose fields are gone or changed.")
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
            clip, column = camera.clip(episode), episode.columns[key]
            videos[key] = camera.signature(clip) if isinstance(clip, Clip) else None
            if isinstance(clip, str):
                camera.check_size()
                notes.append(f"{key!r} is encoded again, with some loss, since {clip}.")
            if isinstance(column, VideoColumn) and column.video.find()[0].has_audio:
                losses.append(f"the sound in the video of {key!r}")
            if thorough and isinstance(clip, Clip):
                deque(clip.blocks(), maxlen=0)  # Reading checks the packets.
        if thorough:
            self._read_everything(episode)
        # An episode may list texts that no frame has, such as paraphrases. They hold while it is whole.
        stored = source.native.get("lerobot", {})
        is_whole = stored.get("length") == len(source) and TASK in source and TASK not in self.output.computed
        listed = stored["listed"] if is_whole and isinstance(stored["listed"], list) else ()
        used = list({text: None for own in (*texts.values(), listed) for text in own if isinstance(text, str)})
        followed = self._references.survey(source, episode)
        facts = {"tasks": used, "videos": videos, "references": followed.facts}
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
        placements = {}
        for split, root in self._roots.items():
            numbers = [task.number for task in self.output.tasks if task.span.split == split]
            self._totals[split] = totals = _Totals()
            for number in numbers:
                totals.add(number, seen[number])
            # Texts keep the source's order. A plain copy keeps the unused too, and with them every number.
            listed = [text for text in self._source.get("tasks", ()) if text in totals.texts or self.output.is_copy]
            self._task_numbers[root] = {text: n for n, text in enumerate(dict.fromkeys([*listed, *totals.texts]))}
            placements[split] = self._place(root, totals.episodes, map(seen.__getitem__, numbers))
        return (next(placements[task.span.split]) for task in self.output.tasks)

    def _place(self, root: str, total: int, tasks: Iterable[Sequence[KeptEpisode]]) -> Iterator[Placement]:
        every = 1 << (total // _SAMPLED_EPISODES).bit_length()
        sampled_frames = _SAMPLED_FRAMES // min(1 << total.bit_length(), _SAMPLED_EPISODES)
        first_episode = first_index = file = 0
        last_video = dict.fromkeys(self.cameras, -1)
        for episodes in tasks:
            videos = {}
            for key in self.cameras:
                # A file holds the packets of one encoder's settings, from one task.
                kinds = [episode.facts["videos"][key] for episode in episodes]
                is_new = (position == 0 or kind != kinds[position - 1] for position, kind in enumerate(kinds))
                numbers = list(accumulate(is_new, initial=last_video[key]))
                videos[key], last_video[key] = numbers[1:], numbers[-1]
            texts = {text: self._task_numbers[root][text] for episode in episodes for text in episode.facts["tasks"]}
            yield Placement(root, episodes, first_episode, first_index, file, videos, texts, every, sampled_frames)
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
                pooled[field.key] = stats.PixelTally(field, tallies).result()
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
            "features": features_of(self.schema, copied),
            **further_info(self.output),
        }


class LeRobotV21Writer(LeRobotWriter):
    VERSION = V21
