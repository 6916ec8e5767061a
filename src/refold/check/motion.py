"""What an episode's numbers show over time: gaps in its clock, idle ends, and actions that are only the state."""

from __future__ import annotations

import numpy as np

from refold.check.block import BlockResult
from refold.check.findings import Fix
from refold.check.values import time_series
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array

_STILL = 0.002
"""Of the most that any dimension of the field moves in the episode."""


def shortest_standstill(schema: Schema, length: int) -> float:
    """The frames that a standstill must last: 8 and half a second, or less in a short episode."""
    return min(max(8, (schema.fps or 0) / 2), max(4, 0.4 * length))


def check_clock(schema: Schema, numbers: dict[str, Array], result: BlockResult) -> None:
    for field in schema.with_role("time"):
        if field.key not in numbers or numbers[field.key].shape[1] != 1:
            continue
        times = numbers[field.key][:, 0]
        steps = np.diff(times)
        if not len(steps) or not np.isfinite(times).all():
            continue
        # Only the column that LeRobot defines is known to be in seconds without saying so.
        in_seconds = schema.fps and (field.unit in ("s", "seconds") or field.key == "timestamp")
        usual = 1 / schema.fps if schema.fps and in_seconds else float(np.median(steps))
        # A real clock jitters, and a float is coarse far from zero.
        slack = usual / 2 + (np.abs(times).max() * np.finfo(field.dtype).eps if "float" in field.dtype else 0)
        off = np.abs(steps - usual) > slack
        if usual > 0 and off.any() and (in_seconds or off.mean() <= 0.2):
            at = int(off.argmax())
            others = f" {off.sum():,} of its {len(steps):,} steps are off." if off.sum() > 1 else ""
            message = f"Time goes from {times[at]:.6g} to {times[at + 1]:.6g}, where a step is {usual:.4g}.{others}"
            result.report("timestamp-gap", field, message, at + 1)
        elif in_seconds and (drifted := np.abs(times - times[0] - usual * np.arange(len(times))) > 2 * slack).any():
            message = f"The clock drifts by over a frame from the {schema.fps:g} fps that the dataset declares."
            result.report("timestamp-gap", field, message, int(drifted.argmax()))


def moves_among(schema: Schema, result: BlockResult, frames: list[int]) -> bool | None:
    """Whether the robot clearly moves in these frames. None if no field can tell."""
    fields = time_series(schema, "state") or time_series(schema, "action")
    matrices = [result.numbers[field.key] for field in fields if field.key in result.numbers]
    if not matrices:
        return None
    return any(np.ptp(own[frames], axis=0).max() > 0.1 * np.ptp(own, axis=0).max() for own in matrices)


def check_motion(schema: Schema, result: BlockResult) -> None:
    def usable(fields: list[Field]) -> list[Field]:
        return [
            field for field in fields if field.key in result.numbers and np.isfinite(result.numbers[field.key]).all()
        ]

    actions, states = usable(time_series(schema, "action")), usable(time_series(schema, "state"))
    if len(result.source_frames) < 3 or not actions:
        return
    for action in actions:
        _check_copy(action, states, result)
    _check_idle_end("idle-start", actions, states, schema, result)
    _check_idle_end("idle-end", actions, states, schema, result)


def _check_idle_end(code: str, actions: list[Field], states: list[Field], schema: Schema, result: BlockResult) -> None:
    length, at_start = len(result.source_frames), code == "idle-start"

    def from_that_end(fields: list[Field]) -> list[Array]:
        return [result.numbers[field.key][:: 1 if at_start else -1] for field in fields]

    # A steady command that is not zero may be a steady speed, so then the state must be still too.
    is_zero = np.mean(np.concatenate([matrix[0] for matrix in from_that_end(actions)]) == 0) > 0.6
    watched = actions if is_zero else actions + states
    count = min(map(_still_frames, from_that_end(watched)))
    if count < shortest_standstill(schema, length) or (count == length and not at_start):
        return
    seconds = f" ({count / schema.fps:.1f} s)" if schema.fps else ""
    end = "first" if at_start else "last"
    message = f"The action does not change in the {end} {count:,} of {length:,} frames{seconds}."
    jitter = max(float(np.abs(matrix[:count] - matrix[0]).max()) for matrix in from_that_end(watched))
    result.report(code, actions[0], message, 0 if at_start else length - count, _trim(watched, jitter))


def _trim(fields: list[Field], jitter: float) -> Fix:
    threshold = float(f"{1.1 * jitter:.2g}")
    fix = Fix.of({"trim": {"idle": [field.key for field in fields], "threshold": threshold}})
    return fix._replace(rank=(-len(fields), threshold))


def _still_frames(matrix: Array) -> int:
    """How many frames at the start are like the first."""
    ordered, spare = np.sort(matrix, axis=0), len(matrix) // 20  # One spike must not make all else look still.
    moved = np.abs(matrix - matrix[0]).max(axis=1) > _STILL * (ordered[-1 - spare] - ordered[spare]).max()
    return int(moved.argmax()) if moved.any() else len(matrix)


def _check_copy(action: Field, states: list[Field], result: BlockResult) -> None:
    commands = result.numbers[action.key]
    commands = commands[:, np.ptp(commands, axis=0) > 0]
    for state in states if commands.size else ():
        positions = result.numbers[state.key]
        near = np.isclose(commands[len(commands) // 2, :, None], positions[len(commands) // 2], 1e-6, 1e-9)
        copied = {a for a, s in np.argwhere(near) if np.allclose(commands[:, a], positions[:, s], 1e-6, 1e-9)}
        # Flags and grippers have so few values that they agree by chance.
        if 2 * len(copied) > commands.shape[1] and any(len(np.unique(commands[:, a])) > 2 for a in copied):
            message = (
                f"{len(copied)} of its {commands.shape[1]} changing dimensions equal {state.key!r} in every frame, "
                "so a policy can learn to stand still. Record the commands, or take the next frame's state."
            )
            result.report("action-copies-state", action, message)
            return
