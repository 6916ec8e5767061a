"""A source's frames as a link gives them: through the recipe, under LeRobot's keys, and numbered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refold.data.column import Column
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field, mask_key
from refold.data.history import Json, Rewrite
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, resolve
from refold.errors import UsageError, listing
from refold.formats.base import Output
from refold.formats.conversion import Conversion
from refold.formats.lerobot.convert import to_lerobot
from refold.formats.lerobot.layout import BOOKKEEPING
from refold.linking.chunks import chunks_in, refuse_what_no_trainer_takes
from refold.loader.batch import Batch
from refold.loader.frames import SourceFrames
from refold.loader.identity import Cache
from refold.loader.pictures import fill_cache
from refold.media.video import is_video
from refold.recipe.applied_prefix import AppliedPrefix
from refold.recipe.history import History
from refold.recipe.plan import Plan, Step
from refold.recipe.recipe import Recipe
from refold.transforms.ops import Move, StepContext

PADDING = "_is_pad"


@dataclass(frozen=True, kw_only=True)
class _Convert(Move):
    schema: Schema
    columns: Callable[[Episode], Mapping[str, Column]]

    def reshape(self, schema: Schema) -> Schema:
        return self.schema

    def run(self, episode: Episode, context: StepContext) -> Episode:
        scratch = {key: column for key, column in episode.columns.items() if key.startswith(SCRATCH_PREFIX)}
        return episode.with_columns({**scratch, **self.columns(episode)})


class LinkedFrames:
    """Items are numbered without gaps. They are all the frames, unless `skip_pauses` leaves some out."""

    def __init__(self, dataset: Dataset, recipe: Recipe, cache: bool) -> None:
        self.dataset = dataset
        self.recipe, plans = recipe.for_training(dataset)
        ((_, self.plan),) = plans.values()
        refuse_what_no_trainer_takes(self.plan)
        if not self.plan.schema.fps:
            raise UsageError("LeRobot needs a frame rate, and the source records none. State it with --fps.")
        self.fps = self.plan.schema.fps
        self._prefix = AppliedPrefix.find(History.of(dataset) if recipe.steps else History(), recipe.steps, 0)
        chunks = chunks_in(self.plan)
        self._masks = {key: mask_key(key) for key in chunks if mask_key(key) in chunks}
        self.conversion = self._convert()
        keys = self.conversion.keys
        self.schema = self.conversion.schema()
        """With the columns that number the frames, which `numbering` gives."""
        self.chunks = {keys[key]: offsets for key, offsets in chunks.items() if key in keys}
        self.videos = {new for old, new in keys.items() if is_video(self.plan.schema[old])}
        self._masks = {keys[key] + PADDING: mask for key, mask in self._masks.items() if key in keys}
        masks = (self.plan.schema[mask].replace(key=key) for key, mask in self._masks.items())
        self._read = self.schema.without(BOOKKEEPING).with_fields(masks)
        convert = _Convert(schema=self._read, columns=self._columns)
        step = Step(StepContext("the link"), "transforms", self.plan.schema, self._read, [convert])
        whole = Plan(self.plan.input, [*self.plan.steps, step], self.plan.listed)
        self._source = SourceFrames(dataset, whole, Cache.of(cache), dataset.reader.name)
        if not len(self._source):
            raise UsageError("no frame is left to link. Loosen the recipe's filters, or choose another split.")
        self._source.wire([key for key, field in self._read.items() if not field.per_episode])
        self._starts = self._source.episodes.starts

    def _convert(self) -> Conversion:
        # Nothing is stored, so no picture has a codec.
        given = self.plan.schema.without(self._masks.values())
        given = given.with_fields(
            f.replace(encoding=None, encoding_chosen=False) for f in given.values() if is_video(f)
        )
        computed = {key for key, lineage in self.plan.lineage.items() if lineage.computed_by}
        prefix = self._prefix
        has_old_keys = prefix.done is not None and prefix.history.is_converted_since(prefix.stage)
        folder, options = self.dataset.reader.folder, {"images": True}
        return to_lerobot(
            Output(self.dataset, given, folder, (), options, False, computed, has_old_keys), is_v3=True, copies=False
        )

    def _columns(self, episode: Episode) -> dict[str, Column]:
        converted = self.conversion.columns(episode, [key for key in self._read if key not in self._masks])
        return converted | {key: episode.columns[mask] for key, mask in self._masks.items()}

    def __len__(self) -> int:
        return len(self._source)

    @cached_property
    def history(self) -> list[Json]:
        """The source's, and then the link's own entry."""
        entries, reader, prefix = list(self.dataset.history), self.dataset.reader, self._prefix
        source: Json = {"name": reader.name, "format": reader.format, "schema": self.dataset.schema.to_dict()}
        if prefix.done is not None:
            # The source has been through the recipe's first steps, so this entry takes the place of those rewrites.
            stage = prefix.history.stages[prefix.stage]
            since = [step.label for step in prefix.history.steps if step.stage >= prefix.stage]
            if stage.position is None or len(since) > len(prefix.matched):
                raise UsageError(
                    f"{reader.name} went through this recipe's first steps, and then through others "
                    f"({listing(since[len(prefix.matched) :]) or 'a merge'}). Take the steps that it has had out of "
                    "the recipe, or link its source."
                )
            entries, source = entries[: stage.position], stage.rewrite.source
        renamed = {old: new for old, new in self.conversion.keys.items() if old != new}
        own = Rewrite(self.recipe.to_dict(), len(self.recipe.steps), source=source, renamed=renamed)
        return [*entries, own.to_dict()]

    @cached_property
    def episodes(self) -> tuple[Frames, Frames]:
        """The source's position of each episode that has items, and the first item of each, and then their count."""
        is_every_frame = len(self) == self._starts[-1]
        firsts = self._starts if is_every_frame else self.frames_of(np.arange(len(self))).searchsorted(self._starts)
        positions = np.flatnonzero(np.diff(firsts))
        return positions, np.append(firsts[positions], len(self))

    def frames_of(self, items: Frames) -> Frames:
        return self._source.frames_of(items)

    def numbering(self, items: Frames) -> dict[str, Array]:
        positions, firsts = self.episodes
        episodes = firsts.searchsorted(items, side="right") - 1
        within = self.frames_of(items) - self._starts[positions[episodes]]
        timestamps = (within / self.fps).astype(np.float32)
        return {"timestamp": timestamps, "frame_index": within, "episode_index": episodes, "index": items}

    def around(self, frames: Frames, offsets: Sequence[int]) -> tuple[Frames, Array]:
        """For each frame, those at these offsets or else its episode's nearest, and which of them lie outside it."""
        after = self._starts.searchsorted(frames, side="right")[:, None]
        wanted = frames[:, None] + np.asarray(offsets, np.int64)
        nearest = wanted.clip(self._starts[after - 1], self._starts[after] - 1)
        return nearest, nearest != wanted

    def read(self, keys: Iterable[str], frames: Frames) -> dict[str, Array]:
        """`KEY_is_pad` is the mask of a recipe's window, so it is true for the frames that are real."""
        fields = [self._read[key] for key in keys]
        batch, order = Batch(Schema(fields), len(frames)), np.argsort(frames, kind="stable")

        def deliver(chunk: Frames, values: Mapping[str, Array]) -> None:
            shaped = {f.key: _as_declared(values[f.key], f) for f in fields}
            batch.put(order[chunk], shaped, slice(None))

        self._source.read(frames[order], None, deliver, [field.key for field in fields])
        return batch.values()

    def has_mask(self, key: str) -> bool:
        return key + PADDING in self._masks

    def episode_values(self, position: int) -> dict[str, Array]:
        """Each as a column of one frame."""
        keys = [key for key, field in self._read.items() if field.per_episode]
        episode = self._source.one_episode(position) if keys else None
        return {key: episode.read_once(key) for key in keys if episode is not None}

    def fill_cache(self) -> None:
        if self._source.cached:
            fill_cache(self._source.cached, None, self.dataset.reader.useful_threads)

    def close(self) -> None:
        self._source.close()


def _as_declared(values: Array, field: Field) -> Array:
    """LeRobot holds a vector of one as a number, and gives a picture of one plane an axis for it."""
    if values.dtype.hasobject:
        if not field.is_picture or field.shape[2:] != (1,):
            return values
        return box((None if cell is None else np.atleast_3d(resolve(cell)) for cell in values.flat), values.shape)
    return values.reshape(len(values), *field.window, *field.fixed_shape)
