"""Whether a robot's recordings fit a checkpoint: their keys, dimensions, pictures, rate and ranges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from refold.check.findings import Finding, Fix
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field, dimension_name, order_of
from refold.data.schema import Schema
from refold.data.values import Array, dense
from refold.errors import DataError, listing
from refold.recipe.checkpoints import CHECKPOINT
from refold.recipe.history import History, repeats_in
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.recipe.scanning import Scanner
from refold.recipe.steps import list_steps
from refold.transforms.keys.renaming import Rename
from refold.transforms.vector.normalize import Normalize

_DEGREES = 180 / math.pi
_NOTABLE_SHARE, _NOTABLE_EXCESS, _FAR_EXCESS = 0.05, 0.25, 2
"""An excess is counted in widths of the range that training saw."""


def compare_with_checkpoint(dataset: Dataset, preparation: Plan, recipe: Recipe) -> Iterator[Finding]:
    fit = recipe.fits[CHECKPOINT]
    for stage in reversed(History.of(dataset).stages):  # A converted copy is compared under the recording's keys.
        renamed = {new: old for old, new in stage.rewrite.renamed.items() if new in preparation.schema}
        if back := {new: old for new, old in renamed.items() if old in fit.schema and new not in fit.schema}:
            preparation = preparation.extended(*list_steps({}, (), [Rename(keys=back)]))
    found = preparation.schema
    plan, repeats = Plan(fit.schema), []
    for listed in (listed for listed in recipe.steps if listed.section == "transforms"):
        plan = plan.extended(listed.fitted(fit.states))
    for applied in History.of(dataset).steps:
        repeats += [label for label, _ in repeats_in(plan, applied)[0]]
    if repeats:
        message = f"It has been through {listing(repeats)} already. Compare the recordings, as the robot gives them."
        yield Finding("checkpoint-mismatch", message)
        return
    read = {key for lineage in plan.lineage.values() for key in lineage.inputs}
    needed = [f for key, f in fit.schema.items() if key in read and (key not in recipe.targets or f.role == "action")]
    unused = [field for key, field in found.items() if key not in fit.schema]
    faults = [finding for field in needed for finding in _compare_field(field, found, unused, plan)]
    yield from faults
    yield from _compare_rate(fit.schema.fps, found.fps)
    unfit = {finding.field for finding in faults if finding.code == "checkpoint-mismatch"}
    usable = [field.key for field in needed if field.key not in unfit and not field.is_picture]
    yield from _compare_ranges(dataset, preparation, plan, usable)


def _compare_field(expected: Field, found: Schema, unused: Sequence[Field], plan: Plan) -> Iterator[Finding]:
    key, field = expected.key, found.get(expected.key)
    if field is None:
        alike = [f.key for f in unused if f.kind == expected.kind and (f.is_picture or f.role == expected.role)]
        others = f" The dataset has {listing(alike)}, which the checkpoint does not read." if alike else ""
        fix = Fix.of({"rename": {alike[0]: key}}) if len(alike) == 1 else None
        yield Finding(
            "checkpoint-mismatch", f"The checkpoint reads it, and the dataset lacks it.{others}", field=key, fix=fix
        )
    elif field.kind != expected.kind or (not field.is_picture and (field.shape or (1,)) != (expected.shape or (1,))):
        message = f"It is {field.describe()}, and the checkpoint takes {expected.describe()}."
        yield Finding("checkpoint-mismatch", message, field=key)
    elif field.is_picture and field.size != expected.size:
        is_resized = any(step.name == "resize" and key in step.before for step in plan.steps)
        sizes = ("x".join(map(str, own.size or ["?"])) for own in (field, expected))
        message = "Its pictures are {}, and those in training were {}.".format(*sizes)
        has_same_form = bool(field.size and expected.size) and math.isclose(_aspect(field), _aspect(expected))
        fix = None if is_resized or not expected.size else Fix.of({"resize": {"keys": [key], "size": [*expected.size]}})
        yield Finding("checkpoint-differs", message, field=key, fix=fix, is_expected=is_resized and has_same_form)
    elif field.dimension_names and expected.dimension_names not in (None, field.dimension_names):
        message = f"Its dimensions are {listing(field.names, 64)}, and in training {listing(expected.names or (), 64)}."
        if order_of(field.names, expected.names):
            fix = Fix.of({"select_dims": {"keys": [key], "dims": list(expected.names or ())}})
            yield Finding("checkpoint-mismatch", message, field=key, fix=fix)
        else:
            yield Finding("checkpoint-differs", message, field=key)
    elif field.dimension_names and not expected.dimension_names:
        message = (
            "The checkpoint does not name its dimensions, so their order is not compared. --trained-on would tell."
        )
        yield Finding("checkpoint-differs", message, field=key, is_expected=True)


def _aspect(field: Field) -> float:
    height, width = field.size or (1, 1)
    return width / height


def _compare_rate(expected: float | None, found: float | None) -> Iterator[Finding]:
    if expected is None or found is None:
        whose = (
            "checkpoint records no frame rate, and --trained-on would tell it"
            if found
            else "dataset records no frame rate"
        )
        yield Finding("checkpoint-differs", f"The {whose}. So the rates are not compared.", is_expected=True)
    elif not math.isclose(expected, found, rel_tol=0.01):
        message = f"It is recorded at {found:g} fps, and the policy was trained at {expected:g}. Run it at that rate."
        yield Finding("checkpoint-differs", message)


def _compare_ranges(dataset: Dataset, preparation: Plan, plan: Plan, usable: Sequence[str]) -> Iterator[Finding]:
    for number, (listed, step) in enumerate(zip(plan.listed, plan.steps, strict=True)):
        if not isinstance(normalize := listed.transform, Normalize):
            continue
        before = Plan(plan.input, plan.steps[:number])
        for field in normalize.fields(step.before):
            lineage = before.lineage.get(field.key)
            # The checkpoint's statistics of what an earlier step has scaled would only repeat that step's.
            is_scaled = lineage and any(s.label == lineage.computed_by and s.name == "normalize" for s in before.steps)
            if not is_scaled and (lineage.inputs if lineage else {field.key}) <= set(usable):
                ranges = _Ranges(field, normalize.statistics_of(field)[0])
                with suppress(DataError):  # It is among the other findings.
                    read = partial(_read, preparation, before, usable, field)
                    for values in Scanner(dataset, skip_bad=True).run(read, as_rows=False):
                        ranges.add(values)
                yield from ranges.findings()


def _read(preparation: Plan, plan: Plan, usable: Sequence[str], field: Field, source: Episode) -> Iterator[Array]:
    if prepared := preparation.run(source):
        episode = plan.run(prepared.with_columns({key: prepared.columns[key] for key in usable}, plan.input))
        for frames in episode.chunks([field.key]) if episode else ():
            if episode and (values := dense(episode.read([field.key], frames)[field.key], field)) is not None:
                yield values


class _Ranges:
    """Where each dimension of a field lies, beside where it lay in training."""

    def __init__(self, field: Field, statistics: Mapping[str, Array]) -> None:
        self._field, self._width = field, field.fixed_shape[-1] if field.shape else 1
        ends = next((ends for ends in (("min", "max"), ("q01", "q99"), ("q10", "q90")) if ends[0] in statistics), None)
        mean, spread = statistics.get("mean", 0), 3 * statistics.get("std", 0)
        low, high = (statistics[name] for name in ends) if ends else (mean - spread, mean + spread)
        self._low, self._high = (
            np.asarray(low).reshape(-1, self._width).min(0),
            np.asarray(high).reshape(-1, self._width).max(0),
        )
        self._least, self._most = np.full_like(self._low, np.inf), np.full_like(self._low, -np.inf)
        self._outside, self._count = np.zeros_like(self._low), 0

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, self._width)
        self._least, self._most = np.fmin(self._least, np.fmin.reduce(rows)), np.fmax(self._most, np.fmax.reduce(rows))
        self._outside += ((rows < self._low) | (rows > self._high)).sum(0)
        self._count += len(rows)

    def findings(self) -> Iterator[Finding]:
        if not self._count:
            return
        key, width = self._field.key, np.maximum(self._high - self._low, 1e-6)
        excesses = np.maximum(self._low - self._least, self._most - self._high).clip(0) / width
        shares = self._outside / self._count
        for dim, (excess, share) in enumerate(zip(excesses.tolist(), shares.tolist(), strict=True)):
            told = (
                f"Dimension {dimension_name(self._field, dim)} lies between {self._least[dim]:.4g} and "
                f"{self._most[dim]:.4g}, and in training between {self._low[dim]:.4g} and {self._high[dim]:.4g}."
            )
            ours, theirs = (np.abs([low[dim], high[dim]]).max() for low, high in self._both())
            if share > _NOTABLE_SHARE and excess > _NOTABLE_EXCESS:
                is_in_degrees = theirs <= 2 * math.pi < ours and ours > _DEGREES / 8 * theirs
                told += f" {share:.0%} of its values are outside, by up to {excess:.3g} times that range."
                told += " Is it in degrees, where training had radians?" * bool(is_in_degrees)
                yield Finding("far-outside-training" if excess > _FAR_EXCESS else "outside-training", told, field=key)
            elif 0 < ours <= 2 * math.pi and theirs > _DEGREES / 3 * ours and theirs > 4 * math.pi:
                yield Finding("outside-training", f"{told} Is it in radians, where training had degrees?", field=key)
        each = listing((f"{dimension_name(self._field, d)}: {e:.0%}" for d, e in enumerate(excesses)), 128)
        message = f"By dimension, it goes beyond training's range by this share of that range. {each}."
        yield Finding(
            "outside-training",
            message if excesses.any() else "It stays within training's range.",
            field=key,
            is_expected=True,
        )

    def _both(self) -> Sequence[tuple[Array, Array]]:
        return (self._least, self._most), (self._low, self._high)
