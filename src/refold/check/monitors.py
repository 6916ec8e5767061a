"""Follow a field through a step of the recipe, and measure what the step clips, cuts or enlarges."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refold.check.block import BlockResult, source_frames_of
from refold.check.findings import Finding, Fix
from refold.check.profiles import Profile
from refold.check.scales import too_large
from refold.check.values import as_matrix, is_low_dim, leaves, read_all, read_matrix
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field, dimension_name
from refold.data.values import Array
from refold.errors import counted, listing
from refold.media.warp import Warp
from refold.recipe.plan import Plan, Step
from refold.transforms.base import Transform
from refold.transforms.image.geometry import Geometric
from refold.transforms.limits import Clamping, ComputeWithLimits, IdRanges, TextLimit, ValueRange

_EXPECTED_CLIPPING = 0.05
_BARELY = 0.25
_LONGEST_FIX = 400


@dataclasses.dataclass
class Monitor(ABC):
    """Follows one field through one step. `measure` runs on any thread, and `add` takes its results in order."""

    number: int
    step: Step
    transform: Transform
    field: Field
    first: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)
    """The split, episode and frame where it first found something."""

    @abstractmethod
    def measure(self, before: Episode, after: Episode, result: BlockResult) -> Any: ...

    @abstractmethod
    def add(self, measurement: Any) -> None: ...

    @abstractmethod
    def findings(self) -> Iterator[Finding]: ...

    def _place(self, episode: Episode, frames: Array, result: BlockResult) -> dict[str, Any]:
        """The first of the frames that are true."""
        if not frames.any():
            return {}
        (number,), (frame,) = result.locate(np.array([frames.argmax()]), source_frames_of(episode))
        return {"split": result.span.split, "episode": int(number), "frame": None if frame < 0 else int(frame)}

    def _finding(self, code: str, message: str, instead: Mapping[str, Any] | None, expected: bool = False) -> Finding:
        """`instead` holds the options that would fix it."""
        fix = None
        if instead:
            ((name, options),) = self.transform.to_record().items()
            changed = {option: value for option, value in {**options, **instead}.items() if value is not None}
            fix = Fix.of({name: changed}, self.step.label)
        fix = fix if fix and len(fix.line) <= _LONGEST_FIX else None
        return Finding(
            code, f"{self.step.label} {message}", field=self.field.key, fix=fix, is_expected=expected, **self.first
        )


@dataclasses.dataclass
class RangeMonitor(Monitor):
    """For a step that scales or codes numbers."""

    limits: ValueRange
    ranges: IdRanges | None

    def __post_init__(self) -> None:
        self._shape = self.field.fixed_shape or (1,)
        self.profile = Profile(self.field, math.prod(self._shape))
        self.clipped = np.zeros(math.prod(self._shape), np.int64)
        self._used: list[set[int]] = [set() for _ in (self.ranges.sizes if self.ranges else ())]

    @property
    def ends(self) -> Array:
        """The lowest and highest limit of each dimension, over the steps of a window."""
        low, high = (end + np.zeros(self._shape) for end in self.limits[:2])
        width = len(self.clipped)
        return np.stack([low.reshape(-1, width).min(axis=0), high.reshape(-1, width).max(axis=0)])

    def outside(self, values: Array) -> Array:
        """Which of them the step clips."""
        low, high, clips, _ = self.limits
        slack = 1e-6 * (np.abs(np.nan_to_num(low)) + np.abs(np.nan_to_num(high)))
        return np.asarray(((values < low - slack) | (values > high + slack)) & clips)

    def measure(self, before: Episode, after: Episode, result: BlockResult) -> Any:
        matrix = read_matrix(before, self.field)
        values = matrix.reshape(len(before), *self.field.window, *self._shape)
        outside, ids = self.outside(values), []
        if self.ranges:
            coded = read_all(after, self.field.key)
            ids = [np.unique(own[~np.isnan(own)]) for own in as_matrix(coded, after.schema[self.field.key]).T]
        place = self._place(before, np.asarray(outside.reshape(len(before), -1).any(axis=1)), result)
        return matrix, outside.reshape(matrix.shape).sum(axis=0), ids, place

    def add(self, measurement: Any) -> None:
        matrix, clipped, ids, place = measurement
        self.profile.add(matrix)
        self.clipped += clipped
        self.first = self.first or place
        for used, own in zip(self._used, ids, strict=True):
            used.update(own.tolist())

    def findings(self) -> Iterator[Finding]:
        if self.clipped.any():
            yield self._clipping()
        if self.ranges:
            yield from self._barely_used(self.ranges)
        elif not self.limits.clips and (
            effect := too_large(self.field, self.ends[0], self.ends[1], self.profile.moments)
        ):
            yield self._finding("normalises-too-large", f"scales {effect}.", {"clip": 10})

    def _clipping(self) -> Finding:
        counts = self.profile.moments.n
        shares = self.clipped / np.maximum(counts, 1)
        worst = int(shares.argmax())
        message = f"clips {percent(self.clipped.sum() / counts.sum())} of the values"
        if len(shares) > 1:
            message += f", most in dimension {dimension_name(self.field, worst)}: {percent(shares[worst])}"
        is_expected = bool(shares[worst] <= _EXPECTED_CLIPPING)
        return self._finding("values-clipped", f"{message}.", self.limits.instead, is_expected)

    def _barely_used(self, ranges: IdRanges) -> Iterator[Finding]:
        by_dim: dict[int, str] = {}
        for used, size, dim in zip(self._used, ranges.sizes, ranges.sources, strict=True):
            # No coding can spread a gripper's two values, or a handful of frames, over many ids.
            if len(used) < _BARELY * min(size, len(np.unique(self.profile.sample(dim))) / 2):
                where = f" in dimension {dimension_name(self.field, dim)}" if self.field.shape else ""
                by_dim.setdefault(dim, f"{len(used)} of {size:,} ids{where}")
        if by_dim:
            digit = ", in one digit of the code" if len(self._used) > len(self.clipped) else ""
            message = f"uses only {listing(by_dim.values(), 8)}{digit}."
            finding = self._finding("tokens-barely-used", message, ranges.instead)
            # `first` is where a value was clipped, which has nothing to do with this.
            yield dataclasses.replace(finding, split=None, episode=None, frame=None, is_expected=not finding.fix)


@dataclasses.dataclass
class ClampMonitor(Monitor):
    """For a step that clamps what it works out from the values."""

    limit: Clamping
    clamped: int = 0

    def measure(self, before: Episode, after: Episode, result: BlockResult) -> Any:
        key = self.field.key
        counts = np.concatenate([self.limit.per_frame(before.read([key], run)[key]) for run in before.chunks([key])])
        return int(counts.sum()), self._place(before, counts > 0, result)

    def add(self, measurement: Any) -> None:
        self.clamped += measurement[0]
        self.first = self.first or measurement[1]

    def findings(self) -> Iterator[Finding]:
        if self.clamped:
            message = f"clamps {counted(self.clamped, self.limit.noun)} in all."
            yield self._finding("values-clipped", message, self.limit.instead)


@dataclasses.dataclass
class TextMonitor(Monitor):
    """For a step that cuts texts to some number of tokens."""

    limit: TextLimit

    def __post_init__(self) -> None:
        self.examples: dict[str, int] = {}
        """Some of the texts as the step gets them, with how many episodes have each."""
        self._texts = self._cut = self._longest = 0

    def measure(self, before: Episode, after: Episode, result: BlockResult) -> Any:
        cells = [list(leaves(cell)) for cell in read_all(before, self.field.key)]
        texts = [text for cell in cells for text in cell]
        distinct = [*dict.fromkeys(texts)]
        lengths = dict(zip(distinct, map(len, self.limit.encode_uncut(distinct)), strict=True))
        cut = {text for text, length in lengths.items() if length > (self.limit.most or length)}
        place = self._place(before, np.array([not cut.isdisjoint(cell) for cell in cells]), result)
        return result.to_count(texts), cut, max(lengths.values(), default=0), place

    def add(self, measurement: Any) -> None:
        texts, cut, longest, place = measurement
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


class ScaleMonitor(Monitor):
    """Reads the map that a geometric step chose for a camera, which takes no pixels."""

    _frames = _enlarged = 0
    _worst: tuple[float, Warp] | None = None

    def measure(self, before: Episode, after: Episode, result: BlockResult) -> Any:
        key = self.step.trace_keys[SCRATCH_PREFIX + self.field.key]
        frames = np.arange(1 if after.columns[key].is_constant else len(after))
        cells = after.read([key], frames)[key]
        warps = [
            None if cell is None else Warp.from_array(np.reshape(next(leaves(cell)), (-1, 10))[0]) for cell in cells
        ]
        scales = np.array([np.linalg.norm(warp.matrix[:2, :2], 2) if warp else 0 for warp in warps]).round(3)
        worst = (float(scales.max()), warps[int(scales.argmax())])
        return len(after), int(np.mean(scales > 1) * len(after)), worst, self._place(after, scales > 1, result)

    def add(self, measurement: Any) -> None:
        frames, enlarged, worst, place = measurement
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
            can_choose = "upscale" in type(self.transform).model_fields
            yield self._finding(
                "image-enlarged", message, {"upscale": False} if can_choose else None, self.step.is_random
            )


def monitors_of(plan: Plan) -> list[Monitor]:
    monitors: list[Monitor] = []
    for number, (listed, step) in enumerate(zip(plan.listed, plan.steps, strict=True)):
        site = number, step, listed.transform
        for op in step.ops:
            if isinstance(op, ComputeWithLimits):
                limits: dict[type, Any] = {type(limit): limit for limit in op.limits()}
                if ValueRange in limits and is_low_dim(op.reads[0]):
                    monitors.append(RangeMonitor(*site, op.reads[0], limits[ValueRange], limits.get(IdRanges)))
                if Clamping in limits:
                    monitors.append(ClampMonitor(*site, op.reads[0], limits[Clamping]))
                if TextLimit in limits:
                    monitors.append(TextMonitor(*site, op.reads[0], limits[TextLimit]))
        if isinstance(listed.transform, Geometric):
            cameras = (field for field in step.before.values() if SCRATCH_PREFIX + field.key in step.trace_keys)
            monitors += [ScaleMonitor(*site, field) for field in cameras]
    return monitors


def count_words(counts: dict[str, int], texts: Sequence[str], most: int = 2000) -> None:
    """Count the first `most` different texts, so that memory stays flat."""
    for text in texts:
        if text in counts or len(counts) < most:
            counts[text] = counts.get(text, 0) + 1


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
