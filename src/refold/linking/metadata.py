"""What lerobot reads of a link: its features, episodes, tasks and statistics."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from refold.data.dataset import Progress
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames, at_present, box, is_boxed, resolve
from refold.errors import DataError, located
from refold.formats.lerobot import layout, stats
from refold.formats.lerobot.arrow import plain
from refold.formats.lerobot.convert import is_picture
from refold.formats.lerobot.declare import features_of, plain_rate, statistics_divisor
from refold.formats.lerobot.features import notes_of
from refold.formats.lerobot.table import has_statistics
from refold.formats.lerobot.versions import V3, EpisodeLine
from refold.linking.frames import LinkedFrames
from refold.statistics import Statistics
from refold.storage import Location
from refold.utils.threads import ThreadPool

STORAGE_FORMAT = "refold"

_BYTES_AT_ONCE = 16 << 20
_MOST_SORTED_ROWS = 1 << 22
_EPISODES_OF_PICTURES = 32


def annotations_of(schema: Schema) -> list[Field]:
    """GR00T's texts, which are numbered along with the tasks."""
    marked = (field for field in schema.values() if notes_of(field).get("is_annotation"))
    return [field for field in marked if field.names or field.dtype == "string"]


def texts_of(values: Array, field: Field) -> Array:
    return box(field.class_names(values.flat), values.shape) if field.names else values


class Metadata:
    """Making one reads every number and text of the link, and a sample of its pictures."""

    def __init__(self, frames: LinkedFrames, progress: Progress | None) -> None:
        self._frames, self._annotations = frames, annotations_of(frames.schema)
        numbered = (field.replace(kind="array", dtype="int64", names=None) for field in self._annotations)
        self._schema = frames.schema.with_fields(numbered)
        per_frame = [field for field in self._schema.values() if not field.per_episode]
        self._pools = {field.key: _Pool(field, len(frames)) for field in per_frame if has_statistics(field)}
        self._tasks = self._find_tasks()
        self._add_numbers(progress)
        self._stats = {key: stats.as_json(pool.result(), len(frames)) for key, pool in self._pools.items()}
        self._stats |= {field.key: self._of_pictures(field) for field in filter(is_picture, per_frame)}

    def _runs(self, keys: Sequence[str]) -> Iterator[Frames]:
        step = max(1, _BYTES_AT_ONCE // sum(self._schema[key].nominal_bytes for key in keys))
        return (np.arange(start, min(start + step, len(self._frames))) for start in range(0, len(self._frames), step))

    def _texts(self, items: Frames) -> dict[str, Array]:
        keys = [layout.TASK, *(field.key for field in self._annotations)]
        values = self._frames.read(keys, self._frames.frames_of(items))
        return values | {field.key: texts_of(values[field.key], field) for field in self._annotations}

    def _find_tasks(self) -> dict[str, int]:
        """Numbered as a rewrite numbers them. It also notes those of each episode."""
        self._of_episodes: list[dict[str, None]] = [{} for _ in self._frames.episodes[0]]
        for items in self._runs([layout.TASK]):
            episodes = self._frames.numbering(items)["episode_index"].tolist()
            for texts in self._texts(items).values():
                for episode, text in dict.fromkeys(zip(episodes, texts.tolist(), strict=True)):
                    if text is None:
                        raise DataError("some frames have no task. Give them one with `set_task`.", episode=episode)
                    self._of_episodes[episode][text] = None
        used = {text: None for own in self._of_episodes for text in own}
        dataset = self._frames.dataset
        is_copy = not self._frames.plan.steps and len(dataset) == sum(
            s.episodes for own in dataset.reader.shards.values() for s in own
        )
        listed = [text for text in dataset.native.get("lerobot", {}).get("tasks", ()) if text in used or is_copy]
        return {text: number for number, text in enumerate(dict.fromkeys([*listed, *used]))}

    def _add_numbers(self, progress: Progress | None) -> None:
        link, numbered = self._frames, [field.key for field in self._annotations]
        keys = [key for key in self._pools if key not in layout.BOOKKEEPING and key not in numbered]
        for items in self._runs([*self._pools]):
            values = link.numbering(items) | link.read(keys, link.frames_of(items))
            for key, texts in self._texts(items).items():
                values["task_index" if key == layout.TASK else key] = np.array([self._tasks[text] for text in texts])
            for key, pool in self._pools.items():
                with located(field=key):
                    pool.add(values[key], items)
            if progress:
                progress(int(values["episode_index"][-1]) + 1, len(self._of_episodes))

    def _of_pictures(self, field: Field) -> dict[str, Any]:
        link, tally = self._frames, stats.PixelTally(field, statistics_divisor(field))
        spans = list(pairwise(link.episodes[1].tolist()))

        def sample(span: tuple[int, int]) -> list[Array]:
            frames = link.frames_of(span[0] + stats.sampled_frames(span[1] - span[0]))
            pictures = at_present(link.read([field.key], frames)[field.key], field)
            return [stats.sampled_pixels(resolve(picture)) for picture in pictures if picture is not None]

        chosen = [spans[number] for number in stats.sampled_frames(len(spans), _EPISODES_OF_PICTURES)]
        with ThreadPool(link.dataset.reader.useful_threads) as pool:
            for (start, stop), pixels in zip(chosen, pool.map(sample, chosen), strict=True):
                tally.add_moments(tally.add_sample(pixels, stop - start), stop - start)
        return {**tally.result(), "count": [len(link)]}

    def write(self, folder: Location) -> None:
        """info.json comes last, so that lerobot opens no folder that is half written."""
        link, version = self._frames, V3(self._schema)
        version.finish(folder, version.write_lines(folder, 0, list(self._lines()), {}), list(self._tasks))
        (folder / layout.STATS_FILE).write_json(self._stats)
        info = {
            "codebase_version": V3.NAME,
            "storage_format": STORAGE_FORMAT,
            "robot_type": link.dataset.native.get("lerobot", {}).get("info", {}).get("robot_type"),
            "total_episodes": len(self._of_episodes),
            "total_frames": len(link),
            "total_tasks": len(self._tasks),
            "fps": plain_rate(link.fps),
            "splits": {"train": f"0:{len(self._of_episodes)}"},
            "video_path": None,
            "features": features_of(self._schema, {}, is_v3=True),
        }
        (folder / layout.INFO_FILE).write(json.dumps(info, indent=4).encode() + b"\n")

    def _lines(self) -> Iterator[EpisodeLine]:
        positions, firsts = (own.tolist() for own in self._frames.episodes)
        for number, (position, (start, stop)) in enumerate(zip(positions, pairwise(firsts), strict=True)):
            stored = self._frames.episode_values(position)
            values = {key: plain(own[0], self._schema[key]) for key, own in stored.items()}
            yield EpisodeLine(number, list(self._of_episodes[number]), stop - start, start, {}, {}, values)


class _Pool:
    """A field's statistics, over every step of every chunk."""

    def __init__(self, field: Field, frames: int) -> None:
        shape = (stats.width_of(field),)
        # Chunks repeat each frame many times, so those of some frames are enough for the quantiles.
        self._every = math.ceil(frames * math.prod(field.window) / _MOST_SORTED_ROWS) if field.window else 1
        self._sorted = Statistics(shape, field.dtype)
        self._all = self._sorted if self._every == 1 else Statistics(shape, field.dtype, quantiles=False)

    def add(self, values: Array, items: Frames) -> None:
        if is_boxed(values):
            raise DataError("some frames have no value, and LeRobot needs one. Drop it, or leave those frames out.")
        values = values.reshape(len(values), -1, *self._all.shape)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            values = np.where(np.isfinite(values), values, np.nan)
        self._all.add(values)
        if self._every > 1:
            self._sorted.add(values[items % self._every == 0])

    def result(self) -> Array:
        moments = self._all.moments()
        quantiles = self._sorted.quantiles(list(stats.QUANTILES.values()))
        return np.where(moments.n > 0, np.vstack([moments.min, moments.max, moments.mean, moments.std, quantiles]), 0)
