"""A step on its way to another machine: as a recipe file holds it, with its fitted state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from refold.recipe.steps import Listed, parse_steps
from refold.transforms.base import TRANSFORMS, FittedTransform, Transform
from refold.transforms.keys.map import FUNCTIONS


class PortableStep(NamedTuple):
    kind: type[Transform]
    saved: Mapping[str, Any] | Transform
    """The steps that refold inserts by itself have no saved form."""
    assets: Mapping[str, Any]
    state: Any
    functions: Mapping[str, Callable[..., Any]]
    place: tuple[str, str, str]

    @classmethod
    def of(cls, step: Listed) -> PortableStep:
        transform = step.transform
        saved = transform.to_dict() if transform.step_name in TRANSFORMS else transform
        state = transform.state if isinstance(transform, FittedTransform) else None
        functions = {name: FUNCTIONS[name] for name in FUNCTIONS if FUNCTIONS[name] in transform.code()}
        return cls(type(transform), saved, transform.assets(), state, functions, step[1:])

    def restore(self) -> Listed:
        if isinstance(self.saved, Transform):
            return Listed(self.saved, *self.place)
        # What a script or a notebook defines has no module whose import would register it.
        TRANSFORMS.add(self.kind.step_name, self.kind)
        for name, function in self.functions.items():
            FUNCTIONS.add(name, function)
        transform = parse_steps("transforms", [self.saved])[0].with_assets(self.assets)
        is_fitted = isinstance(transform, FittedTransform) and self.state is not None
        return Listed(transform.with_state(self.state) if is_fitted else transform, *self.place)  # type: ignore[attr-defined]
