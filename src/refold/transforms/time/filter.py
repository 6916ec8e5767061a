"""Choose episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt, StringConstraints, model_validator

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import UsageError, suggest
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Keep, Part
from refold.transforms.options import Options, option

Value = bool | int | float | str
Positions = Annotated[
    tuple[NonNegativeInt | Annotated[str, StringConstraints(pattern=r"^\d*\.\.\d*$")], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, int | str) else given),
]


class Length(Options):
    min: NonNegativeInt | None = None
    max: NonNegativeInt | None = None


@transform("filter")
class Filter(Transform):
    """Keep the episodes that meet every condition given. All bounds are inclusive.

    Example:
        filter: {where: episode/success, length: {min: 2}}
    """

    where: str | None = option(None, "A field of single values. Alone, it must be true, non-zero or non-empty.")
    equals: Value | None = option(None, "The value, or the class name, that `where` must have.")
    min: int | float | None = option(None, "The least that `where` may be.")
    max: int | float | None = option(None, "The most that `where` may be.")
    among: tuple[Value, ...] | None = option(None, "The values that `where` may have.", alias="in")
    frames: Literal["any", "all", "first", "last"] | None = option(
        None, "Which frames must pass, where `where` is a field that changes during an episode."
    )
    length: Length | None = option(None, "`{min: N, max: N}` frames.")
    episodes: Positions | Mapping[str, Positions] | None = option(
        None, "Positions in each split of the source, such as `[0, 4, 10..19]`, or such lists by split."
    )
    exclude: bool = option(False, "Drop the episodes that meet the conditions, and keep the rest.")

    @model_validator(mode="after")
    def _has_a_condition(self) -> Filter:
        if self.where is None and {self.equals, self.min, self.max, self.among, self.frames} != {None}:
            raise ValueError("say which field to compare with `where: KEY`")
        if self.where is None and self.length in (None, Length()) and self.episodes is None:
            raise ValueError("give a condition: `where`, `length` or `episodes`")
        return self

    @property
    def is_idempotent(self) -> bool:
        return self.episodes is None

    def bind(self, schema: Schema) -> Iterable[Part]:
        conditions: list[Callable[[Episode], bool]] = []
        rows = None
        if self.episodes is not None:
            conditions.append(self._is_listed)
        if (length := self.length) is not None:
            conditions.append(lambda episode: _between(len(episode), length.min, length.max))
        if self.where is not None:
            field = schema[self.where]
            if any(side != 1 for side in field.shape) or field.window or field.dtype == "opaque":
                raise UsageError(f"`where` needs single values, but {field.key!r} is {field.describe()}.")
            test = self._test(field)
            rows = None if conditions else partial(self._kept_rows, field, test)
            conditions.append(partial(self._holds, field, test))
        yield Keep(
            lambda episode: all(condition(episode) for condition in conditions) != self.exclude,
            check_dataset=self._check_positions,
            rows=rows,
            cuts_frames=False,
        )

    def _positions(self, split: str) -> Iterable[int | str]:
        return self.episodes.get(split, ()) if isinstance(self.episodes, Mapping) else self.episodes or ()

    def _is_listed(self, episode: Episode) -> bool:
        index, positions = episode.place["episode"], self._positions(episode.place["split"])
        ranges = ([int(end) if end else None for end in p.split("..")] for p in positions if isinstance(p, str))
        return index in positions or any(_between(index, *ends) for ends in ranges)

    def _check_positions(self, dataset: Dataset) -> None:
        sizes = {split: sum(s.episodes for s in shards) for split, shards in dataset.reader.shards.items()}
        by_split = isinstance(self.episodes, Mapping)
        for split in self.episodes if isinstance(self.episodes, Mapping) else sizes:
            if split not in sizes:
                raise UsageError(f"no split {split!r}. {suggest(split, sizes)}")
            count = sizes[split] if by_split else max(sizes.values())
            for position in self._positions(split):
                if isinstance(position, int) and position >= count:
                    raise UsageError(f"no episode {position}: positions go from 0 to {count - 1}.")

    def _test(self, field: Field) -> Callable[[Any], bool]:
        def typed(value: Value | None) -> Any:
            return None if value is None else _as_stored(value, field)

        low, high = typed(self.min), typed(self.max)
        among = None if self.among is None else {typed(value) for value in self.among}
        equals = typed(self.equals)
        if {low, high, equals} == {None} and among is None:
            return lambda value: bool(value) and value == value  # NaN is not true.
        return lambda value: (
            _between(value, low, high) and (among is None or value in among) and equals in (None, value)
        )

    def _kept_rows(self, field: Field, test: Callable[[Any], bool], rows: Episode) -> Array:
        values = rows.read([field.key], np.arange(len(rows)))[field.key].ravel().tolist()
        cells = (value.item() if isinstance(value, np.ndarray | np.generic) else value for value in values)
        return np.array([(cell is not None and test(cell)) != self.exclude for cell in cells], bool)

    def _holds(self, field: Field, test: Callable[[Any], bool], episode: Episode) -> bool:
        values = np.asarray(episode[field.key], object).ravel().tolist()
        verdicts = [value is not None and test(value) for value in values]
        if self.frames is None and len(set(verdicts)) > 1:
            raise UsageError(
                f"{field.key!r} passes in some frames and not in others. "
                "Say which count with `frames: any`, `all`, `first` or `last`."
            )
        counted = {"first": verdicts[:1], "last": verdicts[-1:]}.get(self.frames or "", verdicts)
        return any(counted) if self.frames == "any" else bool(counted) and all(counted)


def _between(value: Any, low: Any, high: Any) -> bool:
    return bool((low is None or value >= low) and (high is None or value <= high))


def _as_stored(value: Value, field: Field) -> Value:
    """The option as the field would hold it, so that 0.1 equals a float32's 0.1."""
    if field.dtype == "string":
        if not isinstance(value, str):
            raise UsageError(f"{field.key!r} holds text, but {value!r} was read as {type(value).__name__}. Quote it.")
        return value
    if isinstance(value, str) and field.kind == "category" and field.names:
        if value not in field.names:
            raise UsageError(f"{field.key!r} has no class {value!r}. {suggest(value, field.names)}")
        return field.names.index(value)
    if isinstance(value, str):
        raise UsageError(f"{field.key!r} holds {field.dtype}, which cannot be compared with the text {value!r}.")
    with np.errstate(over="ignore"):
        return float(np.asarray(value, field.dtype)) if field.dtype.startswith("float") else value
