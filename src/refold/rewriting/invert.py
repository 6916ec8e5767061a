"""Undo a stored rewrite, as far as its steps allow. The inverse is itself a plan, and runs as any rewrite does."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refold.data.dataset import Dataset
from refold.data.field import SCRATCH_PREFIX, Field, shape_fits
from refold.data.schema import Schema
from refold.errors import UsageError, listing, located
from refold.formats.provenance import PROVENANCE_FILE, TRACE_FILE
from refold.recipe.applied import as_written
from refold.recipe.plan import Plan, Step
from refold.recipe.recipe import Recipe
from refold.rewriting.job import Job
from refold.rewriting.planning import refuse_overlap
from refold.rewriting.traces import StoredTraces
from refold.storage import Location
from refold.transforms.ops import AcrossFrames, Compute, Keep, Move, Op, StepContext, Undo


class Inversion(NamedTuple):
    job: Job
    undone: Sequence[tuple[str, str]]
    """Each step, and how closely one of its fields came back."""
    stayed: Sequence[tuple[str, str]]


def plan_inversion(dataset: Dataset, dest: Location, to: str | None, skip_bad: bool) -> Inversion:
    """Undo the latest rewrite that changed anything and has not been undone."""
    refuse_overlap(dataset, dest)
    position = _latest(dataset.history)
    entry = dataset.history[position]
    with located(file=dataset.reader.folder / PROVENANCE_FILE):
        forward = Recipe.from_dict(entry["recipe"]).plan_quietly(Schema.from_dict(entry["source"]["schema"]))
    unwinding = _Unwinding(dataset, has_traces=position == len(dataset.history) - 1)
    applied = Plan(forward.input, forward.steps[: entry["applied"]])
    # The steps know their fields by the first format's keys, so that is the format to go back to.
    renamed = any("renamed" in later for later in dataset.history[position:])
    way_back = as_written(applied.schema, dataset)
    if renamed or way_back.reshapes:
        unwinding.start_with(way_back)
    if renamed:
        to = to or entry["source"]["format"]
    for step in reversed(applied.steps):
        unwinding.undo(step)
    if not unwinding.undone:
        reasons = "; ".join(f"{label}: {what}" for label, what in unwinding.stayed)
        raise UsageError(f"nothing of this rewrite can be undone. {reasons}".rstrip())
    record = {"recipe": {}, "applied": 0, "undid": position}
    plan = Plan(dataset.schema, unwinding.steps)
    job = Job(dataset, dest, plan, to or dataset.reader.written_as, record, skip_bad=skip_bad)
    return Inversion(job, unwinding.undone, unwinding.stayed)


def _latest(history: Sequence[Mapping[str, Any]]) -> int:
    position = len(history) - 1
    while position >= 0 and not history[position]["applied"]:
        position = min(position, history[position].get("undid", position)) - 1
    if position < 0:
        cause = "records no step that is left to undo" if history else "is missing"
        raise UsageError(f"there is nothing to invert: {PROVENANCE_FILE} {cause}. Point to an output of `refold run`.")
    return position


class _Unwinding:
    def __init__(self, dataset: Dataset, has_traces: bool) -> None:
        self.steps: list[Step] = []
        self.undone: list[tuple[str, str]] = []
        self.stayed: list[tuple[str, str]] = []
        self._dataset = dataset
        self._schema = dataset.schema
        self._has_traces = has_traces and (dataset.reader.folder / TRACE_FILE).exists()
        # Numbers that a later step changed for good. Undoing an earlier step on them would give nonsense.
        self._stuck: set[str] = set()

    @functools.cached_property
    def _traces(self) -> StoredTraces:
        return StoredTraces(self._dataset.reader.folder, self._dataset.splits)

    def start_with(self, move: Move) -> None:
        before, self._schema = self._schema, move.reshape(self._schema)
        self.steps.append(
            Step(StepContext("the way back from the conversion"), "prepare", before, self._schema, [move])
        )

    def undo(self, step: Step) -> None:
        before = self._schema
        ops = list(self._recall(step))
        known = {key for op in ops for key in op.flows}
        restored: set[str] = set()
        needed: set[str] = set()  # What could not be turned back must not be dropped as if it had been.
        inexact: list[str] = []
        for undo in reversed(step.undos):
            op = self._feasible(undo.op, known, needed)
            if op is None and isinstance(undo.op, Compute):
                needed |= {field.key for field in undo.op.reads}
            elif op is not None:
                ops.append(op)
                self._schema = op.reshape(self._schema)
                known |= {key for key in op.flows if key.startswith(SCRATCH_PREFIX)}
                restored |= {key for reads in op.flows.values() for key in reads} | set(op.flows)
                restored |= set(op.drop) if isinstance(op, Move) else set()
                self.undone += [(step.label, f"{key} {self._closeness(key, undo)}") for key in _visible(op.flows)]
                inexact += [key for key in _visible(op.flows) if self._closeness(key, undo) != "exactly"]
        if inexact:
            self.stayed.append((step.label, f"whatever was cut from {listing(inexact)}, or rounded away, stays lost"))
        self._note_what_stays(step, restored)
        if restored:
            self._schema = Move().reshape(self._schema)
            context = StepContext(f"the inverse of {step.label}", checks_output=False)
            self.steps.append(Step(context, "transforms", before, self._schema, ops))

    def _recall(self, step: Step) -> Iterator[Op]:
        for key, name in step.trace_keys.items():
            if (op := step.rederive(key)) is not None:
                yield from filter(None, [self._feasible(op, set(), set())])
            elif self._has_traces and step.must_store(key):
                yield AcrossFrames(Field(key), [], partial(self._traces.column, name))

    def _feasible(self, op: Op, known: set[str], needed: set[str]) -> Op | None:
        if isinstance(op, Move):
            moves = [(key, self._moved(key, field)) for key, field in op.moves if key in self._schema]
            drop = [key for key in op.drop if key in self._schema and key not in needed]
            self._stuck |= {field.key for key, field in moves if key in self._stuck}
            return Move(moves, drop) if moves or drop else None
        reads = op.reads if isinstance(op, Compute) else ()
        return op if all(field.key in known or self._is_as_written(field) for field in reads) else None

    def _moved(self, key: str, field: Field) -> Field:
        now = self._schema[key]
        return now.replace(key=field.key, camera=field.camera, rows=field.rows, native=field.native or now.native)

    def _is_as_written(self, field: Field) -> bool:
        now = self._schema.get(field.key)
        return bool(now) and field.key not in self._stuck and shape_fits(field.shape, now.shape)

    def _closeness(self, key: str, undo: Undo) -> str:
        stored = self._dataset.schema.get(key)
        if not np.all(np.isfinite(undo.bound)):
            return "approximately"
        if np.any(undo.bound):
            return f"within {_rounded_up(float(np.max(undo.bound)))}"
        lossy = stored and stored.is_picture and stored.encoding not in ("png", "tiff", "zlib", "bytes", None)
        return f"up to the loss of {stored.encoding}" if lossy else "exactly"

    def _note_what_stays(self, step: Step, restored: set[str]) -> None:
        changed = [key for op in step.ops if not isinstance(op, Move) for key in _visible(op.flows)]
        changed = [key for key in dict.fromkeys(changed) if key in self._schema and key not in restored]
        self._stuck |= {key for key in changed if not self._schema[key].is_picture}
        gone = [key for key in step.before if key not in step.after and key not in self._schema]
        recoded = [k for k, f in step.after.items() if f.quality or f.encoding != step.before.get(k, f).encoding]
        if any(isinstance(op, Keep) for op in step.ops):
            self.stayed.append((step.label, "the episodes or frames that it left out are gone"))
        if changed:
            self.stayed.append((step.label, f"its change to {listing(changed)} stays"))
        if gone:
            self.stayed.append((step.label, f"it removed {listing(gone)}"))
        if recoded and not step.undos and not changed and not gone:
            self.stayed.append((step.label, f"whatever storing {listing(recoded)} anew has lost stays lost"))


def _visible(flows: Mapping[str, Any]) -> list[str]:
    return [key for key in flows if not key.startswith(SCRATCH_PREFIX)]


def _rounded_up(bound: float) -> str:
    """Three digits, and never less than the bound itself."""
    return f"{bound:.3g}" if float(f"{bound:.3g}") >= bound else f"{bound * 1.005:.3g}"
