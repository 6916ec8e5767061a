"""The formulas of `normalize`. The options span those that known policies were trained with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, StrictBool, model_validator

from refold.data.field import Field
from refold.data.values import Array
from refold.errors import listing
from refold.transforms.limits import ValueRange
from refold.transforms.ops import Note
from refold.transforms.options import Options, option
from refold.transforms.vector.dimensions import rounding_error


class Scaling(Options):
    """`found` is one field's statistics by name, and `treated` says which of its dimensions to scale."""

    method: Literal["mean_std", "min_max", "quantile"] = option("mean_std", "Which statistics set the scale.")
    quantiles: tuple[float, float] = option((0.01, 0.99), "The two that `quantile` maps to -1 and 1.")
    clip: StrictBool | PositiveFloat = option(False, "Keep the result within -1 and 1, or within this size.")
    clip_inverse: bool = option(False, "Clip the policy's output in the same way before undoing the scale.")
    epsilon: NonNegativeFloat = option(0.0, "Added to the deviation, or to the range, before dividing.")
    invert_epsilon: bool = option(True, "Whether the inverse adds `epsilon` too.")
    constant: Literal["zero", "keep", "pass", "epsilon", "zero_unused"] | None = option(
        None, "Another policy's rule for a dimension whose deviation or range is 0. See the page on numbers."
    )
    constant_within: tuple[NonNegativeFloat, NonNegativeFloat] = option(
        (0.0, 0.0), "[a, r]: a deviation or range up to a + r * |mean or lower end| counts as 0."
    )

    @model_validator(mode="after")
    def _options_agree(self) -> Any:
        if not 0 <= self.quantiles[0] < self.quantiles[1] <= 1:
            raise ValueError("`quantiles` takes two rising fractions, such as [0.01, 0.99]")
        if self.quantiles != (0.01, 0.99) and self.method != "quantile":
            raise ValueError("`quantiles` needs `method: quantile`")
        if self.constant in ("epsilon", "zero_unused") and not self.epsilon:
            raise ValueError(f"`constant: {self.constant}` needs an `epsilon`, such as 1e-8")
        return self

    @property
    def ends(self) -> list[str]:
        """The names of the two statistics that the method uses."""
        named = {"mean_std": ["mean", "std"], "min_max": ["min", "max"]}
        return named.get(self.method) or [quantile_name(fraction) for fraction in self.quantiles]

    def span(self, found: Mapping[str, Array]) -> tuple[Array, Array]:
        """The mean and the deviation, or the lower end and the range."""
        first, second = (found[name] for name in self.ends)
        return first, second if self.method == "mean_std" else second - first

    def maps(self, found: Mapping[str, Array], treated: Array) -> tuple[Forward, Backward]:
        """Each rule below is [origin, scale, shift], for `(value - origin) / scale + shift`."""
        origin, span = self.span(found)
        flat = span <= self.constant_within[0] + self.constant_within[1] * np.abs(origin)
        epsilon = self.epsilon * (flat if self.constant == "epsilon" else 1)
        share, shift = (1.0, 0.0) if self.method == "mean_std" else (0.5, -1.0)
        forward: list[Any] = [origin, (span + epsilon) * share, shift]
        backward: list[Any] = [origin, (span + epsilon if self.invert_epsilon else span) * share, shift]
        zero, unchanged = [0, np.inf, 0], [0, 1, 0]

        def where(dimensions: Array, rule: list[Any], otherwise: list[Any]) -> list[Any]:
            return [np.where(dimensions, new, old) for new, old in zip(rule, otherwise, strict=True)]

        if self.constant is None and not self.epsilon:
            # Rare values, such as a gripper's few closings, lie outside equal quantiles and must not be lost.
            reach = np.maximum(found.get("max", origin) - origin, origin - found.get("min", origin)).clip(0)
            forward = where(flat, [origin, np.where(reach > 0, reach, np.inf), 0], forward)
            backward = where(flat, [origin, reach, 0], backward)
        elif self.constant in ("zero", "keep", "pass"):
            forward = where(flat, zero if self.constant == "zero" else unchanged, forward)
            backward = where(flat, unchanged, backward) if self.constant == "pass" else backward
        forward, backward = where(~treated, unchanged, forward), where(~treated, unchanged, backward)
        if self.constant == "zero_unused":
            forward = where(found["min"] == found["max"], zero, forward)
        limit = np.where(treated, float(self.clip or 1), np.inf)
        return (
            Forward(np.stack(np.broadcast_arrays(*forward)), limit if self.clip else None),
            Backward(np.stack(np.broadcast_arrays(*backward)), limit if self.clip_inverse else None),
        )

    def limits(self, forward: Forward, treated: Array) -> list[ValueRange]:
        """The inputs that become -1 and 1, or the size that `clip` gives."""
        origin, scale, shift = forward.terms
        scale, size = np.where(treated & np.isfinite(scale), scale, np.nan), float(self.clip or 1)
        low, high = (origin + (end - shift) * scale for end in (-size, size))
        return [ValueRange(low, high, bool(self.clip), {"clip": None, "clip_inverse": None})]

    def bound(
        self, field: Field, scaled: Field, found: Mapping[str, Array], forward: Forward, backward: Backward
    ) -> Array:
        """Over the range that the statistics saw. The formulas' own error is largest at its ends."""
        origin, span = self.span(found)
        guess = (origin - 10 * span, origin + 10 * span) if self.method == "mean_std" else (origin, origin + span)
        ends = np.stack([found.get("min", guess[0]), found.get("max", guess[1])])
        coded = forward.of(ends)
        error = np.abs(backward.of(coded) - ends) + rounding_error(np.abs(ends) + np.abs(origin), field)
        error += rounding_error(np.abs(coded) + 1, scaled) * backward.terms[1]
        return np.asarray(error.max(0) if "float" in field.dtype else np.floor(error.max(0)))

    def nearly_constant(self, field: Field, found: Mapping[str, Array], treated: Array) -> Iterable[Note]:
        origin, span = self.span(found)
        span = span if self.method == "mean_std" else span / 2
        tiny = (span <= 1e-4 * np.maximum(np.abs(origin), np.clip(span.max(), 0.01, 1))) & treated
        for is_flat in (True, False):
            dims = np.unique(np.nonzero(tiny & ((span == 0) == is_flat))[-1]).tolist()
            if dims:
                names = dict(enumerate(field.names or ()))
                which = listing(f"{dim} ({names[dim]})" if dim in names else dim for dim in dims)
                between = f" between {' and '.join(self.ends)}" if self.method == "quantile" else ""
                effect = "has no scale of its own" if is_flat else "is scaled up until its noise looks like motion"
                yield Note(
                    f"{field.key!r} is {'' if is_flat else 'nearly '}constant{between} in dimension {which}, which "
                    f"{effect}. Check the recording, or leave it as it is with `skip: [{listing(dims, len(dims))}]`.",
                    about_storage=True,
                    cause="constant" if is_flat else None,
                )


def quantile_name(fraction: float) -> str:
    return f"q{fraction * 100:02g}"


class Forward(NamedTuple):
    terms: Array
    """The origin, the scale and the shift of every dimension."""
    limit: Array | None

    def of(self, values: Array) -> Array:
        origin, scale, shift = self.terms
        result: Array = (values - origin) / scale + shift
        return result if self.limit is None else result.clip(-self.limit, self.limit)


class Backward(Forward):
    def of(self, values: Array) -> Array:
        origin, scale, shift = self.terms
        values = values if self.limit is None else values.clip(-self.limit, self.limit)
        return np.asarray((values - shift) * scale + origin)
