"""The inverse of a stored rewrite, as far as its steps allow. It is a plan like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from refold.data.column import Column
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field, shape_fits
from refold.data.schema import Schema
from refold.errors import listing
from refold.recipe.plan import Plan, Step
from refold.transforms.across_frames import FromColumns
from refold.transforms.ops import Compute, Keep, Move, Op, StepContext, Undo


@dataclass(frozen=True)
class UndoConversion(Move):
    """Gives stored columns the keys and shapes that they had before a format spelt them in its own way."""

    reshapes: Sequence[Compute] = ()

    @classmethod
    def between(cls, stored: Schema, written: Schema, keys: Mapping[str, str]) -> UndoConversion:
        """`keys` has the stored key for each written one."""
        moves, reshapes = [], []
        for key, now in keys.items():
            if now in stored:
                field = stored[now].replace(key=key, camera=written[key].camera, rows=written[key].rows)
                if field.is_numeric and {field.shape, written[key].shape} == {(), (1,)}:  # LeRobot stores both alike.
                    found, field = field, field.replace(shape=written[key].shape)
                    reshape = partial(np.expand_dims if field.shape else np.squeeze, axis=-1)
                    reshapes.append(Compute(field, [found], reshape, takes="arrays"))
                moves.append((now, field))
        return cls(moves, list(stored), reshapes)

    def run(self, episode: Episode, context: StepContext) -> Episode:
        episode = super().run(episode, context)
        for op in self.reshapes:
            episode = op.run(episode, context)
        return episode


class StoredInverse:
    """Builds the inverse, one step at a time from the last, and notes what came back and what stayed."""

    def __init__(self, stored: Schema, traces: Callable[[str, Episode], Column] | None, changed: Iterable[str]) -> None:
        """`traces` gives a scratch field's column, if any were saved. `changed` keys were changed for good since."""
        self.moves: list[tuple[Step, Step | None, set[str]]] = []
        """Each step of the inverse, with the step that it undoes and the keys that it restores."""
        self.undone: list[tuple[str, str]] = []
        """Each step, and how closely one of its fields came back."""
        self.stayed: list[tuple[str, str]] = []
        self.schema = self._stored = stored
        self._traces = traces
        # Numbers that a later step changed for good. Undoing an earlier step on them would give nonsense.
        self._stuck = {key for key in changed if key in stored and not stored[key].is_picture}

    @property
    def plan(self) -> Plan:
        return Plan(self._stored, [step for step, _, _ in self.moves])

    def start_with(self, move: Move) -> None:
        before, self.schema = self.schema, move.reshape(self.schema)
        self._stuck = {field.key for key, field in move.moves if key in self._stuck}
        context = StepContext("the way back from the conversion")
        self.moves.append((Step(context, "prepare", before, self.schema, [move]), None, set()))

    def undo(self, step: Step) -> None:
        before = self.schema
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
                self.schema = op.reshape(self.schema)
                known |= {key for key in op.flows if key.startswith(SCRATCH_PREFIX)}
                restored |= {key for reads in op.flows.values() for key in reads} | set(op.flows)
                restored |= set(op.drop) if isinstance(op, Move) else set()
                self.undone += [(step.label, f"{key} {self._closeness(key, undo)}") for key in visible(op.flows)]
                inexact += [key for key in visible(op.flows) if self._closeness(key, undo) != "exactly"]
        if inexact:
            self.stayed.append((step.label, f"whatever was cut from {listing(inexact)}, or rounded away, stays lost"))
        self._note_what_stays(step, restored)
        if restored:
            self.schema = Move().reshape(self.schema)
            context = StepContext(f"the inverse of {step.label}", checks_output=False)
            self.moves.append((Step(context, "transforms", before, self.schema, ops), step, restored))

    def _recall(self, step: Step) -> Iterator[Op]:
        for key, name in step.trace_keys.items():
            if (op := step.rederive(key)) is not None:
                yield from filter(None, [self._feasible(op, set(), set())])
            elif self._traces and step.must_store(key):
                yield FromColumns(Field(key), [], partial(self._traces, name))

    def _feasible(self, op: Op, known: set[str], needed: set[str]) -> Op | None:
        if isinstance(op, Move):
            moves = [(key, self._moved(key, field)) for key, field in op.moves if key in self.schema]
            drop = [key for key in op.drop if key in self.schema and key not in needed]
            self._stuck |= {field.key for key, field in moves if key in self._stuck}
            return Move(moves, drop) if moves or drop else None
        reads = op.reads if isinstance(op, Compute) else ()
        return op if all(field.key in known or self._is_as_written(field) for field in reads) else None

    def _moved(self, key: str, field: Field) -> Field:
        now = self.schema[key]
        return now.replace(key=field.key, camera=field.camera, rows=field.rows, native=field.native or now.native)

    def _is_as_written(self, field: Field) -> bool:
        now = self.schema.get(field.key)
        return bool(now) and field.key not in self._stuck and shape_fits(field.shape, now.shape)

    def _closeness(self, key: str, undo: Undo) -> str:
        stored = self._stored.get(key)
        if not np.all(np.isfinite(undo.bound)):
            return "approximately"
        if np.any(undo.bound):
            return f"within {_rounded_up(float(np.max(undo.bound)))}"
        lossy = stored and stored.is_picture and stored.encoding not in ("png", "tiff", "zlib", "bytes", None)
        return f"up to the loss of {stored.encoding}" if lossy else "exactly"

    def _note_what_stays(self, step: Step, restored: set[str]) -> None:
        changed = [key for key in sorted(computed_keys(step)) if key in self.schema and key not in restored]
        self._stuck |= {key for key in changed if not self.schema[key].is_picture}
        gone = [key for key in step.before if key not in step.after and key not in self.schema]
        recoded = [k for k, f in step.after.items() if f.quality or f.encoding != step.before.get(k, f).encoding]
        if any(isinstance(op, Keep) for op in step.ops):
            self.stayed.append((step.label, "the episodes or frames that it left out are gone"))
        if changed:
            self.stayed.append((step.label, f"its change to {listing(changed)} stays"))
        if gone:
            self.stayed.append((step.label, f"it removed {listing(gone)}"))
        if recoded and not step.undos and not changed and not gone:
            self.stayed.append((step.label, f"whatever storing {listing(recoded)} anew has lost stays lost"))


def computed_keys(step: Step) -> frozenset[str]:
    """The fields whose values a step makes or changes."""
    return frozenset(key for op in step.ops if not isinstance(op, Move) for key in visible(op.flows))


def visible(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if not key.startswith(SCRATCH_PREFIX)]


def _rounded_up(bound: float) -> str:
    """Three digits, and never less than the bound itself."""
    return f"{bound:.3g}" if float(f"{bound:.3g}") >= bound else f"{bound * 1.005:.3g}"
