"""Serve one robot: keep the frames that the recipe's windows look back to."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn
from refold.data.episode import Episode
from refold.data.field import Field, describe_shape
from refold.data.values import Array, box, concatenate, is_boxed, resolve
from refold.errors import DataError, UsageError, listing, warn
from refold.recipe.apply import Server
from refold.recipe.observe import to_array
from refold.recipe.plan import Plan, Step
from refold.recipe.trace import Trace
from refold.transforms.across_frames import AcrossFrames, Carried

_ONE_FRAME = np.zeros(1, np.int64)

_SCRATCH = Field("")


class Stream:
    """A recipe that runs on one robot's frames in order, and keeps those that its windows look back to.

    Get one from `Recipe.stream`. For each frame, it gives what the loader gives in evaluation mode.
    It holds one robot's recent frames, so it belongs to one thread. Call `reset` when an episode starts.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._carried: dict[tuple[int, str], Array] = {}
        self._frames: deque[dict[str, Array]] = deque()
        self._predicted: list[Array] = []
        """What is left of each chunk that `ensemble` has been given, the oldest first."""

    def reset(self) -> None:
        """Forget the earlier frames and predictions, so that the next frame starts an episode."""
        self._carried.clear()
        self._frames.clear()
        self._predicted.clear()

    def apply(self, observation: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        """Run the recipe on the next frame. A target whose window reaches into the future is left out."""
        observed = self._server.observe([observation])
        plan = self._server.plan(observed.schema)
        unknowable = {op.field.key for _, op in plan.across_frames(observed.schema) if op.looks_ahead}
        inputs = {key for output in unknowable for key in _inputs_of(plan, output) if self._server.is_target(key, plan)}
        observed = observed.with_columns({key: c for key, c in observed.columns.items() if key not in inputs})
        across = plan.across_frames(observed.columns)
        windows = list(dropwhile(lambda found: isinstance(found[1], Carried), across))
        for step, op in windows:
            if isinstance(op, Carried):
                raise UsageError(f"on a robot it must come before {windows[0][0].label}. Move it.", step=step.label)
            if op.looks_ahead:
                raise UsageError(
                    f"it needs later frames of {op.reads[0].key!r}, which a robot has not seen yet. "
                    f"If only training has that, list it under `targets:`. If it is a goal, pass {op.field.key!r}.",
                    step=step.label,
                )
        if not across:
            return self._server.answer(plan, observed, observed.schema)

        if windows and not self._frames and any(step.name in ("subsample", "resample") for step in plan.steps):
            warn("the recipe's windows were made of subsampled frames. Feed the stream at that lower rate.")
        # Each frame goes through the steps before the first window once, and is kept as they leave it.
        first = plan.steps.index(windows[0][0]) if windows else len(plan.steps)
        done, carried = self._carry(plan, across[: len(across) - len(windows)], observed)
        early = self._server.read(plan, done, first, carried, _ONE_FRAME)
        schema = windows[0][0].before if windows else plan.schema
        frame = {key: _owned(values) for key, values in early.items()}
        if self._frames and frame.keys() != self._frames[-1].keys():
            odd = listing(sorted(map(repr, frame.keys() ^ self._frames[-1].keys())))
            raise DataError(f"this frame differs from the last in the keys {odd}. Keep them the same, or `reset`.")
        frames = [*self._frames, frame]
        fields = {key: schema.get(key, _SCRATCH) for key in frame}
        columns = {key: ArrayColumn(concatenate([each[key] for each in frames], fields[key])) for key in frame}
        answer = self._server.answer(plan, Episode(schema, columns, len(frames)), observed.schema, first)
        self._frames = deque(frames, maxlen=sum({step: op.back for step, op in windows}.values()))
        return answer

    __call__ = apply

    def _carry(self, plan: Plan, ops: Sequence[tuple[Step, AcrossFrames]], frame: Episode) -> tuple[int, Episode]:
        """Run the steps as far as the last of these, each going on from its last result. Also gives their count."""
        done = 0
        for step, op in ops:
            start, done, key = done, plan.steps.index(step) + 1, op.field.key
            values = self._server.read(plan, start, done, frame, _ONE_FRAME)
            both = np.concatenate([self._carried.get((done, key), values[key]), values[key]])
            self._carried[done, key] = values[key] = op.function(both)[1:]
            frame = Episode(step.after, {key: ArrayColumn(own) for key, own in values.items()}, 1)
        return done, frame

    def ensemble(self, commands: Any = None, decay: float = 0.01) -> Array:
        """ACT's temporal ensembling: the command for this step, averaged over all the chunks that reach it.

        Call it once at every step, with the chunk that `invert` gave, whose first row is for this step, or with
        nothing where the policy did not run. The oldest prediction weighs 1, and the i-th after it exp(-decay * i).
        It averages number by number, which is wrong for an angle that wraps or a quaternion that changes sign.
        """
        chunks = self._predicted
        if commands is not None:
            chunk = np.array(to_array(commands))
            if chunk.dtype == object or chunk.ndim != 2 or not chunk.size:
                raise UsageError(
                    f"`ensemble` takes one chunk of numbers, (steps, dimensions), and this is {chunk.dtype} "
                    f"{describe_shape(chunk.shape)}. Pass the action that `invert` gave, without a batch axis."
                )
            if chunks and chunk.shape[1] != chunks[0].shape[1]:
                raise DataError(f"this chunk has {chunk.shape[1]} dimensions, and the last had {chunks[0].shape[1]}.")
            if not np.isfinite(chunk).all():
                raise DataError("this chunk holds NaN or infinity, which is no command. Discard it.")
            chunks = [*chunks, chunk]
        if not chunks:
            raise UsageError("no chunk reaches this step. Run the policy, and pass its commands.")
        self._predicted = [chunk[1:] for chunk in chunks if len(chunk) > 1]
        weights = np.exp(-decay * np.arange(len(chunks)))
        mean: Array = weights @ np.array([chunk[0] for chunk in chunks]) / weights.sum()
        return mean.astype(np.result_type(chunks[-1].dtype, np.float32))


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
