"""Several datasets as one, each with its own repairs and its own statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field, mask_key
from refold.data.schema import Schema
from refold.data.values import blank
from refold.errors import UsageError, located
from refold.recipe.dimension_order import reordering
from refold.recipe.plan import Plan, make_plan
from refold.recipe.steps import Listed, list_steps, parse_steps
from refold.transforms.base import FittedTransform, Transform
from refold.transforms.ops import Compute, Part


class Source(NamedTuple):
    dataset: Dataset
    weight: float
    steps: Sequence[Listed] = ()
    """What runs on it before the recipe."""
    alignment: Sequence[Listed] = ()
    """The steps that then make it like the others: they order its dimensions, and add the cameras that it lacks."""
    stand_ins: Mapping[str, bool | int] = {}
    """The value of each key that those add."""


class Mixture:
    """`Mixture({"bridge": (dataset, weight, prepare), ...})` goes to `Recipe.fit` and `Loader` as a dataset does.

    A source's share of the samples is its weight over the sum. `prepare` is a list of steps, or a recipe, that
    gives it the common keys; it may be left out. A camera that a source lacks is black there, and false in
    `KEY_mask`. An epoch has `samples_per_epoch` samples, by default as many as the sources have frames. `draws` is
    another name for that.
    """

    def __init__(
        self, sources: Mapping[str, Sequence[Any]], draws: int | None = None, *, samples_per_epoch: int | None = None
    ) -> None:
        self.draws = draws if samples_per_epoch is None else samples_per_epoch
        if not sources or (self.draws is not None and self.draws < 1):
            raise UsageError("a mixture needs at least one source, and at least one sample in an epoch.")
        own: dict[str, Source] = {}
        schemas = []
        for name, given in sources.items():
            with located(source=name):
                own[name] = _source(given)
                schemas.append(_plan(own[name]).schema)
        self.schema = Schema(field for schema in reversed(schemas) for field in schema.values())
        """The fields that any source has once it is prepared."""
        on_cameras = [f for f in self.schema.values() if f.is_numeric and (f.is_picture or f.camera)]
        uneven = tuple(field for field in on_cameras if not all(field.key in schema for schema in schemas))
        self.sources = {}
        for (name, source), schema in zip(own.items(), schemas, strict=True):
            blanks = _AbsentCameras(fields={field.key: field.replace(native={}).to_dict() for field in uneven})
            steps = [Listed(blanks, "prepare", "absent cameras", "")] if uneven else []
            steps = [*reordering(schema, schemas, "the first source"), *steps]
            self.sources[name] = source._replace(alignment=steps, stand_ins=dict(blanks.stand_ins(schema)))
        self.schema = self.schema.with_fields(Field(mask_key(field.key), dtype="bool") for field in uneven)

    @property
    def splits(self) -> dict[str, int]:
        splits = [source.dataset.splits for source in self.sources.values()]
        return {name: sum(own.get(name, 0) for own in splits) for each in splits for name in each}

    def __len__(self) -> int:
        """The number of episodes, before any filter."""
        return sum(len(source.dataset) for source in self.sources.values())

    def __iter__(self) -> Iterator[Episode]:
        """The prepared episodes, source by source."""
        for source in self.sources.values():
            yield from (episode for episode in map(_plan(source).run, source.dataset) if episode is not None)

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(f'{name} ({source.weight:g})' for name, source in self.sources.items())}>"


def _source(given: Any) -> Source:
    parts = tuple(given) if isinstance(given, tuple | list) else (given,)
    defaults: tuple[Any, ...] = (None, 1, None)
    dataset, weight, prepare = (*parts, *defaults[len(parts) :])[:3]
    if not isinstance(dataset, Dataset) or len(parts) > 3:
        raise UsageError(
            "a source is (dataset, weight, prepare), with a dataset from `refold.open` or `from_episodes`."
        )
    if not isinstance(weight, int | float | np.number) or not 0 < weight < math.inf:
        raise UsageError(f"its weight is {weight!r}. Give a number above 0.")
    if isinstance(prepare, Mapping):
        raise UsageError("`prepare` is a list of steps, or a Recipe. Put the step in a list.")
    if hasattr(prepare, "steps"):
        steps = [step.transform for step in prepare.steps]
    else:
        steps = list(parse_steps("prepare", prepare or ()))
    for step in steps:
        if isinstance(step, FittedTransform) and step.needs_data:
            raise UsageError(
                f"`{step.step_name}` must be fitted, so put it in the recipe. There, each source gets its own."
            )
    listed = list_steps({}, steps, ())
    return Source(dataset, float(weight), [step._replace(label=f"its own {step.label}") for step in listed])


def _plan(source: Source) -> Plan:
    return make_plan([*source.steps, *source.alignment], source.dataset.schema, {})


class _AbsentCameras(Transform):
    """Zeros for those of `fields` that a source lacks, and for each a mask that says whether it is real."""

    step_name: ClassVar[str] = "absent cameras"
    fields: Mapping[str, Mapping[str, Any]]

    def stand_ins(self, schema: Schema) -> Iterator[tuple[str, bool | int]]:
        for key in self.fields:
            if key not in schema:
                yield key, 0
            if mask_key(key) not in schema:
                yield mask_key(key), key in schema

    def bind(self, schema: Schema) -> Iterable[Part]:
        for key, value in self.stand_ins(schema):
            field = Field(key, **self.fields[key]) if key in self.fields else Field(key, dtype="bool")
            if field.is_picture and field.camera and field.camera in schema:
                field = field.with_size(schema[field.camera].size)
            yield Compute(field.replace(is_stand_in=field.is_picture), [], partial(blank, field, value))
