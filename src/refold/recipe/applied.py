"""Which of a recipe's first steps a dataset has been through already, according to its `refold.json`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.errors import RefoldError, UsageError, listing, warn
from refold.recipe.steps import Fit, Listed
from refold.transforms.ops import Compute, Move, StepContext


class Baked(NamedTuple):
    steps: int = 0
    """How many of the recipe's steps."""
    input: Schema | None = None
    """The schema that the first of them met."""
    states: Mapping[str, Mapping[str, Any]] = {}
    """As `Fit.states`: for those steps, and for any later ones that the rewrite's recipe shares."""


class _Applied(NamedTuple):
    step: Listed
    state: Mapping[str, Any] | None


Parse = Callable[[Mapping[str, Any]], tuple[Sequence[Listed], Fit | None]]


def find_baked(steps: Sequence[Listed], own: int, dataset: Dataset, parse: Parse) -> Baked:
    """The longest run of first steps that equals what was applied, from the start of some rewrite on.

    The first `own` steps are a mixture's for this source, which the later ones' chains know nothing of.
    """
    best, extra = Baked(), list[Listed]()
    matched: list[_Applied] = []
    applied: list[_Applied] = []
    for entry in reversed(dataset.history):
        if "undid" in entry:
            break
        try:
            listed, fit = parse(entry["recipe"])
        except RefoldError as error:
            warn(f"an earlier rewrite of {dataset.reader.name} cannot be compared with this recipe: {error}")
            break
        states = fit.states if fit else {}
        applied = [*(_Applied(step, states.get(step.chain)) for step in listed[: entry["applied"]]), *applied]
        pairs = list(zip(steps, applied, strict=False))
        count = len(list(takewhile(lambda pair: _are_same(pair[0], pair[1].step), pairs)))
        shared = {step.chain: states[step.chain] for step in steps if step.chain in states and count >= own}
        is_same_recipe = bool(shared) and count == len(applied)
        if is_same_recipe or (count > best.steps and any(step.section != "fields" for step in steps[:count])):
            shared.update((ours.chain, state) for ours, (_, state) in pairs[:count] if state)
            best = Baked(count, Schema.from_dict(entry["source"]["schema"]), shared)
            matched = applied[:count]
            extra = [step for step, _ in applied[count:] if step.transform.step_name != "encode"]
    for each in applied:
        if not any(each is other for other in matched):
            _check_unmatched(each.step, steps, dataset)
    if extra:
        others = listing(step.label for step in extra)
        told = f"{dataset.reader.name} was rewritten with the first steps of this recipe, and then {others}"
        if any(step.transform.changes_units for step in extra):
            raise UsageError(f"{told}, which this recipe would not undo. Use the rewrite's recipe, or its source.")
        warn(f"{told}. A robot that runs this recipe will not get those.")
    return best


def _are_same(ours: Listed, theirs: Listed) -> bool:
    return bool(ours.transform.identity() == theirs.transform.identity())


def _check_unmatched(applied: Listed, steps: Sequence[Listed], dataset: Dataset) -> None:
    """A field that is normalised twice still trains, and then drives the robot in the wrong units."""
    if not applied.transform.changes_units:
        return

    def keys_of(step: Listed) -> set[str]:
        patterns = getattr(step.transform, "keys", None) or ["*"]
        return {key for key in dataset.schema for pattern in patterns if fnmatchcase(key, pattern)}

    told = f"{dataset.reader.name} went through {applied.label} of another recipe in a rewrite"
    for step in steps:
        if type(step.transform) is type(applied.transform) and (both := keys_of(step) & keys_of(applied)):
            raise UsageError(
                f"{told}, which this one would not undo, so {listing(sorted(both))} would get it twice. "
                "Start the recipe with the rewrite's steps, or use its source.",
                step=step.label,
            )
    if steps:
        warn(f"{told}. This recipe's `apply` and `invert` will not, unless it starts with the rewrite's steps.")


@dataclass(frozen=True)
class WayBack(Move):
    """A move, after which the columns that a format keeps in another shape get their own again."""

    reshapes: Sequence[Compute] = ()

    def run(self, episode: Episode, context: StepContext) -> Episode:
        episode = super().run(episode, context)
        for op in self.reshapes:
            episode = op.run(episode, context)
        return episode


def as_written(written: Schema, dataset: Dataset) -> WayBack:
    """Give a dataset the keys that its latest steps left, where a format has since renamed or added some."""
    moves, reshapes = [], []
    since = list(takewhile(lambda entry: not entry["applied"], reversed(dataset.history)))
    stored_keys = {key: key for key in written}
    for entry in dataset.history[-len(since) - 1 :]:
        stored_keys = {key: entry.get("renamed", {}).get(stored, stored) for key, stored in stored_keys.items()}
    for key, stored in stored_keys.items():
        if stored in dataset.schema:
            field = dataset.schema[stored].replace(key=key, camera=written[key].camera, rows=written[key].rows)
            if field.is_numeric and {field.shape, written[key].shape} == {(), (1,)}:  # LeRobot stores both alike.
                found, field = field, field.replace(shape=written[key].shape)
                reshape = partial(np.expand_dims if field.shape else np.squeeze, axis=-1)
                reshapes.append(Compute(field, [found], reshape, takes="arrays"))
            moves.append((stored, field))
    return WayBack(moves, list(dataset.schema), reshapes)


def check_states(steps: Sequence[Listed], baked: Baked, fit: Fit) -> None:
    for step in steps[: baked.steps]:
        if step.chain in baked.states and fit.states.get(step.chain) != baked.states[step.chain]:
            raise UsageError(
                "the dataset has been through this step with other fitted state, so `invert` would be wrong. "
                "Use the fitted recipe of the rewrite, or fit this one to the rewritten dataset.",
                step=step.label,
            )
