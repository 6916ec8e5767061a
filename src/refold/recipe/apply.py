"""Run a recipe on a robot's frames. A batch is treated as one short episode, so the kernels are the rewrite's."""

from __future__ import annotations

import functools
import json
import secrets
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading, Slot
from refold.data.episode import Episode
from refold.data.field import GOAL_PREFIX, Field, Shape
from refold.data.kinds import attach_cameras, attach_rows, infer_kind
from refold.data.schema import Schema
from refold.data.values import Array, Frames, blank, dense, unbox
from refold.errors import MissingKeyError, RefoldError, UsageError, located, suggest, warn
from refold.recipe.collate import collate
from refold.recipe.observe import by_key, observe
from refold.recipe.plan import Plan, make_plan
from refold.recipe.steps import Fit, Listed, basis_of
from refold.recipe.trace import Trace
from refold.transforms.across_frames import FromColumns
from refold.transforms.keys.declare import FieldSpec, declare

_USUAL_SHAPES: Mapping[str, Shape] = {
    "image": (None, None, 3),
    "depth": (None, None),
    "mask": (None, None),
    "intrinsics": (3, 3),
    "boxes": (None, 4),
    "points": (None, 2),
    "text": (),
}
_NUMBERS = Field("")


class Server:
    """The `transforms` of one recipe for one source. It remembers the plans of the schemas that it has met."""

    def __init__(
        self,
        steps: Sequence[Listed],
        specs: Mapping[str, FieldSpec],
        targets: Sequence[str],
        fit: Fit | None,
        fingerprint: str,
        source: str | None,
    ) -> None:
        if fit and not fit.states and fit.basis not in (None, basis_of(steps)):
            raise UsageError("`fields` or `prepare` has changed since the recipe was fitted. Fit it again.")
        self._steps = [step for step in steps if step.section == "transforms"]
        self._specs = specs
        self._targets = targets
        self._fit = fit
        self._fingerprint = fingerprint
        self._source = source
        self._warned: set[str] = set()
        self.plan = functools.lru_cache(maxsize=128)(self._plan)
        self._wired = functools.lru_cache(maxsize=128)(_wire)
        self._stand_in = functools.cache(self._make_stand_in)

    def apply(
        self, samples: Sequence[Mapping[str, Any]], training: bool, seed: int | None, *, batched: bool
    ) -> tuple[dict[str, Any], Trace]:
        observed = self.observe(samples)
        plan = self.plan(observed.schema)
        for step, op in plan.across_frames(observed.schema):
            raise UsageError(
                f"it needs other frames of {op.reads[0].key!r}, and `apply` sees only one. "
                "Leave a target out of the observation, or use `recipe.stream()`.",
                step=step.label,
            )
        if seed is not None and seed < 0:
            raise UsageError(f"the seed is {seed}. Choose one of 0 or more.")
        chosen = secrets.randbits(63) if training and seed is None else seed or 0
        reading = Reading((lambda sample: (chosen, 0, sample, 0)) if training else None)
        return self.answer(plan, observed, observed.schema, reading=reading, batched=batched)

    def answer(
        self,
        plan: Plan,
        frames: Episode,
        observed: Schema,
        done: int = 0,
        reading: Reading | None = None,
        batched: bool = False,
    ) -> tuple[dict[str, Any], Trace]:
        """The outputs for all of `frames` as a batch, or else for the last. They have been through `done` steps."""
        wanted = np.arange(0 if batched else len(frames) - 1, len(frames))
        try:
            values = self.read(plan, done, len(plan.steps), frames, wanted, reading)
            remembered = {key[1:]: _plain(values.pop(key)) for key in plan.trace_keys if key in values}
            if batched:
                outputs = collate(values, plan.schema)
            else:
                outputs = {key: unbox(value, plan.schema[key])[0] for key, value in values.items()}
        except RefoldError as error:
            sample = error.place.pop("frame", None)
            error.place.update(sample=sample if batched else None)
            raise
        batch_size = len(frames) if batched else None
        return outputs, Trace(self._fingerprint, self._source, observed, remembered, batch_size)

    def read(
        self, plan: Plan, start: int, stop: int, frames: Episode, wanted: Frames, reading: Reading | None = None
    ) -> dict[str, Array]:
        """What the steps from `start` to `stop` make of the `wanted` frames."""
        reading = reading or Reading()
        reading.given = frames.columns
        given = tuple([(key, column if column.is_constant else None) for key, column in frames.columns.items()])
        columns = self._wired(plan, start, stop, given, len(frames)) or _run(plan, start, stop, frames)
        return {key: reading.get(column, wanted) for key, column in columns.items()}

    def observe(self, samples: Sequence[Mapping[str, Any]]) -> Episode:
        given = by_key(samples)
        known = self._fit.schema if self._fit else Schema()
        if not samples:
            fields = [*known.values()] or self._named_fields()
            return Episode(Schema(fields), {f.key: ArrayColumn(np.empty(0, object)) for f in fields}, 0)
        observed = [self._column(key, values, known) for key, values in given.items()]
        observed += [self._stand_in(key) for key in (self._fit.stand_ins if self._fit else ()) if key not in given]
        columns = {field.key: column for field, column in observed}
        return Episode(Schema([field for field, _ in observed], known.fps), columns, len(samples))

    def _column(self, key: str, given: Sequence[Any], known: Schema, is_constant: bool = False) -> tuple[Field, Column]:
        field, values = observe(key, given, known.get(key), self._spec(key) if self._specs else None)
        return field, ArrayColumn(values, is_constant=is_constant)

    def _make_stand_in(self, key: str) -> tuple[Field, Column]:
        assert self._fit
        known = self._fit.schema
        return self._column(key, [blank(known[key], self._fit.stand_ins[key])], known, is_constant=True)

    def _spec(self, key: str) -> FieldSpec | None:
        matches = (spec for pattern, spec in self._specs.items() if fnmatchcase(key, pattern))
        return self._specs.get(key) or next(matches, None)

    def is_target(self, key: str, plan: Plan) -> bool:
        """Whether only training has this input. `action` stands for the action, whatever its key."""
        if "action" in self._targets and key in plan.input and plan.input[key].role == "action":
            return True
        return any(key == target or fnmatchcase(key, target) for target in self._targets)

    def fitted_plan(self) -> Plan:
        if self._fit is None:
            raise UsageError("without a trace, `invert` needs a fitted recipe. Pass the trace that `apply` returned.")
        return self.plan(self._fit.schema)

    def _plan(self, observed: Schema) -> Plan:
        bind = partial(make_plan, self._steps, states=self._fit.states if self._fit else {})
        if self._fit:
            plan = bind(self._fitted_input(observed, self._fit.schema))
        else:
            try:  # The recipe may name `action` because it makes it, as `concat` and `rename` do.
                plan = bind(self._declared_input(observed, assume_action=False))
            except MissingKeyError:
                plan = bind(self._declared_input(observed, assume_action=True))
        self._check_presence(plan, observed)
        _check_goals(plan, observed)
        for note in plan.notes(about_storage=False):
            if note.text not in self._warned:
                self._warned.add(note.text)
                warn(note.text)
        return plan

    def _fitted_input(self, observed: Schema, known: Schema) -> Schema:
        # A picture that is absent has whatever size its camera has today.
        absent = [field for field in known.values() if field.key not in observed and field.is_picture and field.camera]
        schema = known.with_fields([*observed.values(), *(field.with_size(None) for field in absent)])
        # An observed field may come from a cache, which does not tell roles apart.
        schema = schema.with_fields(schema[key].replace(role=field.role) for key, field in known.items())
        return attach_cameras(schema, settled=known)

    def _declared_input(self, observed: Schema, assume_action: bool) -> Schema:
        schema = attach_cameras(observed.with_fields(self._absent_fields(observed, assume_action))).with_guessed_roles()
        specs = {key: spec for key, spec in self._specs.items() if any(fnmatchcase(k, key) or k == key for k in schema)}
        with located(step="fields"):
            schema = attach_rows(declare(schema, specs))
        # Their count differs from frame to frame, even if it happens not to in this call.
        counted = [f for f in schema.values() if f.rows or (f.kind in ("boxes", "points") and len(f.shape) > 1)]
        return schema.with_fields(field.replace(shape=(None, *field.shape[1:])) for field in counted)

    def _absent_fields(self, observed: Schema, assume_action: bool = True) -> list[Field]:
        """Stand-ins for what the recipe speaks of and the observation lacks, so that it can be inverted."""
        options = json.dumps([step.transform.identity() for step in self._steps]) if assume_action else ""
        named = [key for key in self._targets if json.dumps(key) in options or not key.startswith("action")]
        fields = []
        for key in dict.fromkeys([*self._specs, *named]):
            if key not in observed and not set(key) & set("*?["):
                spec = self._specs.get(key, FieldSpec())
                guesses = (infer_kind(key, "float32", shape) for shape in ((None, 4), (3, 3), (None, None)))
                kind = spec.kind or next((guess for guess in guesses if guess != "array"), "array")
                kind = "text" if spec.role == "instruction" and not spec.kind else kind
                dtype = spec.dtype or {"text": "string", "image": "uint8"}.get(kind, "float32")
                width = len(spec.names) if spec.names and kind == "array" else None
                shape = _USUAL_SHAPES.get(kind, (width,)) if spec.shape is None else spec.shape
                fields.append(Field(key, kind, dtype, shape))
        return fields

    def _named_fields(self) -> list[Field]:
        """Stand-ins for an empty batch, which shows no keys. As with None, what nothing describes is text."""
        schema = Schema(self._absent_fields(Schema()))
        for count, step in enumerate(self._steps):
            made = make_plan(self._steps[:count], schema, {}).schema
            keys = getattr(step.transform, "keys", None) or ()
            missing = [key for key in keys if key not in made and not set(key) & set("*?[")]
            schema = schema.with_fields(Field(key, "text", "string") for key in missing)
        return [*schema.values()]

    def _check_presence(self, plan: Plan, observed: Schema) -> None:
        for lineage in plan.lineage.values():
            for key in sorted(lineage.inputs):
                if key not in observed and not self.is_target(key, plan):
                    raise UsageError(
                        f"the observation has no {key!r}. {suggest(key, observed)} "
                        "If only training has it, list it under `targets:`.",
                        step=lineage.named_by,
                    )


def _check_goals(plan: Plan, observed: Schema) -> None:
    """In training a goal is a copy of a field as the earlier steps left it. A robot's must have had the same."""
    for count, step in enumerate(plan.steps):
        for goal in (key for key in observed if key.startswith(GOAL_PREFIX)) if step.name == "goal_frame" else ():
            for earlier in plan.steps[:count]:
                written = {key for op in earlier.ops for key in op.flows}
                if (goal in written) != (goal.removeprefix(GOAL_PREFIX) in written):
                    raise UsageError(
                        f"{earlier.label} comes before it and does not treat {goal!r} as it treats its source, so "
                        "the robot's goal would differ from training's. Move `goal_frame` before that step.",
                        step=step.label,
                    )


def _wire(
    plan: Plan, start: int, stop: int, given: Sequence[tuple[str, Column | None]], length: int
) -> Mapping[str, Column] | None:
    """As `_run`, for any frames with these keys and constants. None if an operation would keep what it has read."""
    columns = {key: constant or Slot(key) for key, constant in given}
    steps = plan.steps[start:stop]
    if not all(isinstance(op, FromColumns) for _, op in Plan(plan.input, steps).across_frames(columns)):
        return None
    schema = steps[0].before if steps else plan.input
    return _run(plan, start, stop, Episode(schema.without(schema.keys() - columns), columns, length))


def _run(plan: Plan, start: int, stop: int, frames: Episode) -> Mapping[str, Column]:
    episode = Plan(frames.schema, plan.steps[start:stop]).run(frames, on_robot=True)
    assert episode is not None
    keys = (*plan.schema, *plan.trace_keys) if stop == len(plan.steps) else episode.columns
    return {key: episode.columns[key] for key in keys if key in episode.columns}


def _plain(values: Array) -> Array:
    stacked = dense(values, _NUMBERS)
    return values if stacked is None else np.array(stacked)
