"""A recipe bound to what training reads: every source, and the schema that their samples share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.column import Reading
from refold.data.dataset import Dataset
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import UsageError, listing, located, warn
from refold.loader.batch import Batch
from refold.loader.frames import SampleSeed, SourceFrames
from refold.loader.identity import Cache
from refold.loader.order import BLOCK_FRAMES, SampleIndices
from refold.recipe.collate import collate
from refold.recipe.dimension_order import check_mixed_names
from refold.recipe.mixture import Mixture
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe

SOURCE_KEY = "source"


class Feed:
    """Reads any samples into batches. What it gives depends on their indices alone."""

    def __init__(self, data: Dataset | Mixture, recipe: Recipe, seed: int, training: bool, cache: Cache | None) -> None:
        self.recipe, plans = recipe.for_training(data)
        self.names = list(plans)
        self._data = data
        self._is_mixture = isinstance(data, Mixture)
        self._seed, self._training, self._cache = seed, training, cache
        self.sources = []
        for name, (dataset, plan) in plans.items():
            with located(source=name if self._is_mixture else None):
                plan.warn(about_storage=False)
                self.sources.append(SourceFrames(dataset, plan, cache, name))
                if not len(self.sources[-1]):
                    raise UsageError("no frame is left to load. Loosen the recipe's filters, or choose another split.")
        self._on_batches = self.sources[0].on_batches
        self.schema = _shared({name: source.on_batches.input for name, source in zip(plans, self.sources, strict=True)})
        check_mixed_names({name: plan for name, (_, plan) in plans.items()}, self.schema)
        _check_rates({name: plan for name, (_, plan) in plans.items()})
        if self._is_mixture and (SOURCE_KEY in self.schema or any(s.on_batches.steps for s in self.sources)):
            raise UsageError(
                f"a mixture can have no field called {SOURCE_KEY!r}, and no step that needs a whole batch, such as "
                "`pad` without a `size`. Rename the field, or give the size."
            )
        for name, source in zip(plans, self.sources, strict=True):
            with located(source=name if self._is_mixture else None):
                source.wire(list(self.schema))

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self._data, self.recipe, self._seed, self._training, self._cache)

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def pieces(self, indices: SampleIndices) -> list[Array]:
        """Positions among `indices`, in units of work that keep neighbouring frames together."""
        is_flat = np.array([source.is_flat for source in self.sources])[indices.source]
        order = np.lexsort((np.where(is_flat, 0, indices.frame), indices.epoch, indices.source))
        cuts = np.flatnonzero(np.diff(indices.source[order]) | np.diff(indices.epoch[order])) + 1
        groups = np.split(order, cuts)
        return [piece for own in groups for piece in ([own] if is_flat[own[0]] else _runs(own, indices.frame[own]))]

    def fill(self, batches: Sequence[Batch], batch_size: int, indices: SampleIndices, piece: Array) -> None:
        """Read the samples at the positions `piece`. Position p is row p % batch_size of batch p // batch_size."""

        def deliver(chunk: Array, values: Mapping[str, Array]) -> None:
            numbers, rows = np.divmod(piece[chunk], batch_size)
            for number in set(numbers.tolist()):
                picked = slice(None) if len(batches) == 1 else numbers == number
                batches[number].put(rows[picked], values, picked)

        source, epoch = int(indices.source[piece[0]]), int(indices.epoch[piece[0]])
        seed = (lambda index: (self._seed, epoch, index, source)) if self._training else None
        with located(source=self.names[source] if self._is_mixture else None):
            self.sources[source].read(self.sources[source].frames_of(indices.frame[piece]), seed, deliver)

    def finish(self, batch: Batch, indices: SampleIndices, positions: Array) -> dict[str, Any]:
        if self._on_batches.steps:
            episode = self._on_batches.run(batch.episode())
            assert episode is not None
            values = episode.read(episode.schema, np.arange(len(episode)), Reading(self._seeds(indices, positions)))
            return collate(values, episode.schema)
        named = {SOURCE_KEY: [self.names[source] for source in indices.source[positions]]} if self._is_mixture else {}
        return {**batch.collated(), **named}

    def _seeds(self, indices: SampleIndices, positions: Array) -> SampleSeed | None:
        def seed(position: int) -> tuple[int, ...]:
            source, index, epoch = (int(numbers[positions[position]]) for numbers in indices)
            return self._seed, epoch, index, source

        return seed if self._training else None


def _runs(positions: Array, frames: Array) -> list[Array]:
    """About a block's worth each, and cut between neighbouring frames only where a run is long."""
    gaps = {*(np.flatnonzero(np.diff(frames) > 1) + 1).tolist()}
    cuts = [0]
    for position in range(1, len(frames)):
        size = position - cuts[-1]
        if (size >= BLOCK_FRAMES and position in gaps) or size >= 2 * BLOCK_FRAMES:
            cuts.append(position)
    return np.split(positions, cuts[1:])


def _check_rates(plans: Mapping[str, Plan]) -> None:
    windows = [(name, step) for name, plan in plans.items() for step in plan.steps if step.name == "window"]
    rates = {name: step.before.fps for name, step in windows if step.before.fps}
    if len(set(rates.values())) > 1:
        warn(
            f"{windows[0][1].label}: the sources differ in their frame rate, so a window is longer in one than in "
            f"another: {listing(f'{rate:g} fps in {name}' for name, rate in rates.items())}. "
            "To even that out, give the faster a `subsample` among its own steps."
        )


def _shared(schemas: Mapping[str, Schema]) -> Schema:
    (first_name, first), *others = schemas.items()
    keys = dict.fromkeys(key for schema in schemas.values() for key in schema)
    if partial := [key for key in keys if not all(key in schema for schema in schemas.values())]:
        warn(f"not every source has {listing(partial)}, so batches leave that out. `select` what training needs.")
    if opaque := [key for key, field in first.items() if field.dtype == "opaque"]:
        raise UsageError(f"refold cannot decode {listing(opaque)}. Drop it in the recipe.")
    shared = first.without(partial)
    for name, schema in others:
        shared = Schema(_joint(field, schema[key], first_name, name) for key, field in shared.items())
    return shared


def _joint(ours: Field, theirs: Field, our_name: str, their_name: str) -> Field:
    if (ours.shape, ours.window, ours.is_numeric) != (theirs.shape, theirs.window, theirs.is_numeric):
        remedy = "`resize`" if ours.is_picture else "`pad_dims`, `slice`"
        raise UsageError(
            f"{ours.key!r} is {ours.describe()} in {our_name!r}, but {theirs.describe()} in {their_name!r}. "
            f"Make them agree with {remedy} or `drop`."
        )
    return ours.replace(dtype=np.result_type(ours.dtype, theirs.dtype).name) if ours.is_numeric else ours
