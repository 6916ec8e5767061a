"""Serve one robot: keep the frames that the recipe's windows look back to."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, box, concatenate, is_boxed, resolve
from refold.errors import DataError, UsageError, listing, warn
from refold.recipe.apply import Server
from refold.recipe.plan import Plan
from refold.recipe.trace import Trace


class Stream:
    """A recipe that runs on one robot's frames in order, and keeps those that its windows look back to.

    Get one from `Recipe.stream`. For each frame, it gives what the loader gives in evaluation mode.
    It holds one robot's recent frames, so it belongs to one thread. Call `reset` when an episode starts.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._frames: deque[dict[str, Array]] = deque()

    def reset(self) -> None:
        """Forget the earlier frames, so that the next one starts an episode."""
        self._frames.clear()

    def apply(self, observation: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        """Run the recipe on the next frame. A target whose window reaches into the future is left out."""
        observed = self._server.observe([observation])
        plan = self._server.plan(observed.schema)
        unknowable = {op.field.key for _, op in plan.across_frames(observed.schema) if op.looks_ahead}
        inputs = {key for output in unknowable for key in _inputs_of(plan, output) if self._server.is_target(key, plan)}
        observed = observed.with_columns({key: c for key, c in observed.columns.items() if key not in inputs})
        windows = list(plan.across_frames(observed.columns))
        for step, op in windows:
            if op.looks_ahead:
                raise UsageError(
                    f"it needs later frames of {op.reads[0].key!r}, which a robot has not seen yet. "
                    f"If only training has that, list it under `targets:`. If it is a goal, pass {op.field.key!r}.",
                    step=step.label,
                )
        if not windows:
            return self._server.answer(plan, observed, observed.schema)

        if not self._frames and any(step.name == "subsample" for step in plan.steps):
            warn("the recipe's windows were made of subsampled frames. Feed the stream at that lower rate.")
        # Each frame goes through the steps before the first window once, and is kept as they leave it.
        first = plan.steps.index(windows[0][0])
        early = Plan(plan.input, plan.steps[:first]).run(observed, on_robot=True)
        assert early is not None
        frame = {key: _owned(values) for key, values in early.read(early.columns, np.zeros(1, np.int64)).items()}
        if self._frames and frame.keys() != self._frames[-1].keys():
            odd = listing(sorted(map(repr, frame.keys() ^ self._frames[-1].keys())))
            raise DataError(f"this frame differs from the last in the keys {odd}. Keep them the same, or `reset`.")
        frames = [*self._frames, frame]
        fields = {key: early.schema.get(key) or Field(key) for key in frame}
        columns = {key: ArrayColumn(concatenate([each[key] for each in frames], fields[key])) for key in frame}
        answer = self._server.answer(plan, Episode(early.schema, columns, len(frames)), observed.schema, first)
        self._frames = deque(frames, maxlen=sum({step: op.back for step, op in windows}.values()))
        return answer

    __call__ = apply


def _inputs_of(plan: Plan, key: str) -> set[str]:
    for count in range(len(plan.steps), 0, -1):
        if key in (lineage := Plan(plan.input, plan.steps[:count]).lineage):
            return set(lineage[key].inputs)
    return set()


def _owned(values: Array) -> Array:
    """A copy, since a camera's driver may fill the same buffer with its next frame."""
    if not is_boxed(values):
        return values.copy()
    cells = map(resolve, values.flat)
    return box((cell.copy() if isinstance(cell, np.ndarray) else cell for cell in cells), values.shape)
