"""What a recipe does to the data: what it clips, cuts, enlarges and cannot undo."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.episode import Episode
from refold.data.errors import listing
from refold.data.field import SCRATCH_PREFIX, Field
from refold.data.values import Array
from refold.media.warp import Warp
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.recipe.round_trip import RoundTrip
from refold.report.cells import as_lanes, is_narrow, leaves, read_lanes
from refold.report.findings import Finding, Fix
from refold.report.pieces import Piece, dimension_name, origins_of
from refold.report.profiles import Profile
from refold.transforms.base import Transform
from refold.transforms.gauges import Gauged, IdRanges, Limits, TextLimit
from refold.transforms.geometry import Geometric
from refold.transforms.ops import Keep

_EXPECTED_CLIPPING = 0.05
_BARELY = 0.25
_LONGEST_FIX = 400


class Meter(ABC):
    """Follows one field through one step. `measure` runs on any thread, and `add` takes its results in order."""

    def __init__(self, plan: Plan, number: int, transform: Transform, field: Field) -> None:
        self.number, self.field = number, field
        self.step, self._transform = plan.steps[number], transform
        self.first: dict[str, Any] = {}
        """The place where it first found something."""

    @abstractmethod
    def measure(self, before: Episode, after: Episode, piece: Piece) -> Any: ...

    @abstractmethod
    def add(self, reading: Any) -> None: ...

    @abstractmethod
    def findings(self) -> Iterator[Finding]: ...

    def _place(self, episode: Episode, frames: Array, piece: Piece) -> dict[str, Any]:
        if not frames.any():
            return {}
        (number,), (frame,) = piece.locate(np.array([frames.argmax()]), origins_of(episode))
        return {"split": piece.span.split, "episode": int(number), "frame": None if frame < 0 else int(frame)}

    def _finding(self, code: str, message: str, instead: Mapping[str, Any] | None, expected: bool = False) -> Finding:
        fix = None
        if instead:
            ((name, options),) = self._transform.to_record().items()
            changed = {option: value for option, value in {**options, **instead}.items() if value is not None}
            fix = Fix.of({name: changed}, self.step.label)
        fix = fix if fix and len(fix.line) <= _LONGEST_FIX else None
        return Finding(
            code, f"{self.step.label} {message}", field=self.field.key, fix=fix, is_expected=expected, **self.first
        )


class RangeMeter(Meter):
    """For a step that scales or codes numbers."""

    def __init__(self, limits: Limits, ranges: IdRanges | None, *bound: Any) -> None:
        super().__init__(*bound)
        self.limits, self._ranges = limits, ranges
        self._shape = tuple(side or 0 for side in self.field.shape) or (1,)
        self.profile = Profile(self.field, math.prod(self._shape))
        self.clipped = np.zeros(math.prod(self._shape), np.int64)
        self._used: list[set[int]] = [set() for _ in (ranges.sizes if ranges else ())]

    @property
    def ends(self) -> Array:
        """The lowest and highest limit of each dimension, over the steps of a window."""
        low, high = (end + np.zeros(self._shape) for end in self.limits[:2])
        width = len(self.clipped)
        return np.stack([low.reshape(-1, width).min(axis=0), high.reshape(-1, width).max(axis=0)])

    def measure(self, before: Episode, after: Episode, piece: Piece) -> Any:
        lanes = read_lanes(before, self.field)
        values = lanes.reshape(len(before), *self.field.window, *self._shape)
        low, high, clips, _ = self.limits
        slack = 1e-6 * (np.abs(low) + np.abs(high))
        outside = ((values < low - slack) | (values > high + slack)) & clips
        ids = []
        if self._ranges:
            coded = after.read([self.field.key], np.arange(len(after)))[self.field.key]
            ids = [np.unique(own[~np.isnan(own)]) for own in as_lanes(coded, after.schema[self.field.key]).T]
        place = self._place(before, outside.reshape(len(before), -1).any(axis=1), piece)
        return lanes, outside.reshape(lanes.shape).sum(axis=0), ids, place

    def add(self, reading: Any) -> None:
        lanes, clipped, ids, place = reading
        self.profile.add(lanes)
        self.clipped += clipped
        self.first = self.first or place
        for used, own in zip(self._used, ids, strict=True):
            used.update(own.tolist())

    def findings(self) -> Iterator[Finding]:
        counts = self.profile.moments.n
        if self.clipped.any():
            shares = self.clipped / np.maximum(counts, 1)
            worst = int(shares.argmax())
            most = f", most in dimension {dimension_name(self.field, worst)}: {percent(shares[worst])}"
            message = f"clips {percent(self.clipped.sum() / counts.sum())} of the values{most * (len(shares) > 1)}."
            yield self._finding(
                "values-clipped", message, self.limits.instead, bool(shares[worst] <= _EXPECTED_CLIPPING)
            )
        sparse: dict[int, str] = {}
        for used, size, lane in zip(self._used, *(self._ranges or ((), ()))[:2], strict=True):
            # No coding can spread a gripper's two values, or a handful of frames, over many ids.
            if len(used) < _BARELY * min(size, len(np.unique(self.profile.sample(lane))) / 2):
                sparse.setdefault(
                    lane,
                    f"{len(used)} of {size:,} ids"
                    + f" in dimension {dimension_name(self.field, lane)}" * bool(self.field.shape),
                )
        if sparse and self._ranges:
            in_one_digit = ", in one digit of the code" * (len(self._used) > len(self.clipped))
            finding = self._finding(
                "tokens-barely-used", f"uses only {listing(sparse.values(), 8)}{in_one_digit}.", self._ranges.instead
            )
            yield Finding(
                finding.code, finding.message, field=finding.field, fix=finding.fix, is_expected=not finding.fix
            )


class TextMeter(Meter):
    def __init__(self, limit: TextLimit, *bound: Any) -> None:
        super().__init__(*bound)
        self.limit = limit
        self.examples: dict[str, int] = {}
        """Some of the texts as the step gets them, with how many episodes have each."""
        self._texts = self._cut = self._longest = 0

    def measure(self, before: Episode, after: Episode, piece: Piece) -> Any:
        cells = [[*leaves(cell)] for cell in before.read([self.field.key], np.arange(len(before)))[self.field.key]]
        texts = [text for cell in cells for text in cell]
        distinct = [*dict.fromkeys(texts)]
        lengths = dict(zip(distinct, map(len, self.limit.encode_uncut(distinct)), strict=True))
        cut = {text for text, length in lengths.items() if length > (self.limit.most or length)}
        place = self._place(before, np.array([not cut.isdisjoint(cell) for cell in cells]), piece)
        return texts if piece.is_table else distinct, cut, max(lengths.values(), default=0), place

    def add(self, reading: Any) -> None:
        texts, cut, longest, place = reading
        self._texts += len(texts)
        self._cut += sum(text in cut for text in texts)
        self._longest, self.first = max(self._longest, longest), self.first or place
        count_words(self.examples, texts)

    def findings(self) -> Iterator[Finding]:
        if self._cut:
            message = (
                f"cuts {self._cut:,} of {self._texts:,} texts ({percent(self._cut / self._texts)}) to "
                f"{self.limit.most} tokens. The longest has {self._longest}."
            )
            yield self._finding("text-truncated", message, {self.limit.option: self._longest})


class ScaleMeter(Meter):
    """Reads the map that a geometric step chose for a camera, which takes no pixels."""

    _frames = _enlarged = 0
    _worst: tuple[float, Warp] | None = None

    def measure(self, before: Episode, after: Episode, piece: Piece) -> Any:
        key = self.step.trace_keys[SCRATCH_PREFIX + self.field.key]
        frames = np.arange(1 if after.columns[key].is_constant else len(after))
        cells = after.read([key], frames)[key]
        warps = [
            None if cell is None else Warp.from_array(np.reshape(next(leaves(cell)), (-1, 10))[0]) for cell in cells
        ]
        scales = np.array([np.linalg.norm(warp.matrix[:2, :2], 2) if warp else 0 for warp in warps]).round(3)
        worst = (float(scales.max()), warps[int(scales.argmax())])
        return len(after), int(np.mean(scales > 1) * len(after)), worst, self._place(after, scales > 1, piece)

    def add(self, reading: Any) -> None:
        frames, enlarged, worst, place = reading
        self._frames, self._enlarged, self.first = self._frames + frames, self._enlarged + enlarged, self.first or place
        self._worst = worst if self._worst is None or worst[0] > self._worst[0] else self._worst

    def findings(self) -> Iterator[Finding]:
        # A random crop that goes back to the picture's own size is meant to zoom a little.
        if self._enlarged and self._worst and self._worst[0] > (1.25 if self.step.is_random else 1):
            scale, warp = self._worst
            message = (
                f"enlarges {percent(self._enlarged / self._frames)} of the pictures, by up to {scale:.3g} times "
                f"(from {warp.before[0]}x{warp.before[1]}), which adds no detail."
            )
            can_choose = "upscale" in type(self._transform).model_fields
            yield self._finding(
                "image-enlarged", message, {"upscale": False} if can_choose else None, self.step.is_random
            )


def meters_of(recipe: Recipe, plan: Plan) -> list[Meter]:
    meters: list[Meter] = []
    for number, (listed, step) in enumerate(zip(recipe.steps, plan.steps, strict=False)):
        bound = plan, number, listed.transform
        for op in step.ops:
            gauges: dict[type, Any] = {type(gauge): gauge for gauge in op.gauges()} if isinstance(op, Gauged) else {}
            if isinstance(op, Gauged) and Limits in gauges and is_narrow(op.reads[0]):
                meters.append(RangeMeter(gauges[Limits], gauges.get(IdRanges), *bound, op.reads[0]))
            if isinstance(op, Gauged) and TextLimit in gauges:
                meters.append(TextMeter(gauges[TextLimit], *bound, op.reads[0]))
        if isinstance(listed.transform, Geometric):
            cameras = (field for field in step.before.values() if SCRATCH_PREFIX + field.key in step.trace_keys)
            meters += [ScaleMeter(*bound, field) for field in cameras]
    return meters


def without_inverse(plan: Plan) -> Iterator[Finding]:
    for step in plan.steps:
        changes = [op for op in step.ops if not isinstance(op, Keep)]
        if step.section == "transforms" and step.inverse == "none" and changes:
            keys = [*dict.fromkeys(key for op in changes for key in op.flows if key in step.after)]
            effect = (
                f"leaves {listing(map(repr, keys), 4)} as this step made it"
                if keys
                else "cannot bring back what it removes"
            )
            message = f"{step.label} has no inverse, so `invert` {effect}."
            yield Finding("no-inverse", message, field=keys[0] if len(keys) == 1 else None)


def round_trip_errors(trips: Sequence[RoundTrip]) -> Iterator[Finding]:
    for field, errors in trips:
        unit = field.unit or "the source's units"
        each = listing((f"{error:.2g}" for error in errors), 128)
        worst = dimension_name(field, int(errors.argmax()))
        message = f"Through the recipe and back, it is off by at most {errors.max():.3g}, in {unit}."
        message = message if errors.any() else "Through the recipe and back, it is unchanged."
        yield Finding(
            "round-trip-error",
            message + f" Dimension {worst} is the worst of [{each}]." * bool(len(errors) > 1 and errors.any()),
            field=field.key,
        )


def count_words(counts: dict[str, int], texts: Sequence[str], most: int = 2000) -> None:
    """Count the first `most` different texts, so that memory stays flat."""
    for text in texts:
        if text in counts or len(counts) < most:
            counts[text] = counts.get(text, 0) + 1


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
