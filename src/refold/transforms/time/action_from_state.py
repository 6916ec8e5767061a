"""Make actions of the states that the robot went on to reach."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Frames
from refold.errors import UsageError
from refold.transforms.across_frames import AcrossFrames
from refold.transforms.base import Transform, require_numbers, transform
from refold.transforms.ops import Part
from refold.transforms.options import option
from refold.transforms.time.timeline import Cut


class _Target(AcrossFrames):
    runs_on_robot = False


@transform("action_from_state")
class ActionFromState(Transform):
    """Make each frame's action the state of the next frame, with the state's names, parts and unit.

    On the robot the action is a target like any other: `apply` leaves it out, and `invert` gives the state to move
    to. An action that the step replaces does not come back.

    Example:
        action_from_state: {state: observation/state, last: drop}
    """

    state: str | None = option(None, "The key of the state. By default, the field with that role.")
    into: str = option("action", "The key of the result. It replaces an action of that name.", min_length=1)
    last: Literal["repeat", "drop"] = option(
        "repeat", "The last frame has no next. Its action repeats its own state, or the frame is dropped."
    )

    def bind(self, schema: Schema) -> Iterable[Part]:
        state = schema[self.state] if self.state else schema.only("state", "state: KEY")
        require_numbers(state)
        action = Field(self.into, dtype=state.dtype, shape=state.shape).replace(state.meaning, role="action")
        if state.per_episode or action.per_episode or state.kind != "array":
            raise UsageError("the state and the action must be arrays with a value in each frame. Choose other keys.")
        if self.into == state.key or (self.into in schema and schema[self.into].role not in ("action", None)):
            raise UsageError(f"{self.into!r} exists already, and is no action. Give `into` another key.")
        yield _Target(action, [state], _following)
        if self.last == "drop":
            yield Cut(_all_but_the_last, fps=schema.fps)


def _following(states: Any) -> Any:
    return [*states[1:], *states[-1:]] if isinstance(states, list) else np.concatenate([states[1:], states[-1:]])


def _all_but_the_last(episode: Episode) -> Frames | bool:
    return len(episode) > 1 and np.arange(len(episode) - 1)
