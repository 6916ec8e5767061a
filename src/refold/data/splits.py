"""Split expressions as TFDS writes them: `train[:100]`, `train[10%:90%]+val`, `train[2shard]`, `all`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from refold.errors import UsageError, suggest

R = TypeVar("R")
_TERM = re.compile(r"(?P<name>[^\[\]]+?)\s*(?:\[(?P<slice>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<number>-?\d[\d_]*(?:\.\d*)?)\s*(?P<unit>%|shard)?")
_EXAMPLES = "Write it like train, train[:100], train[10%:90%], train[2shard] or train[:5]+val."


class Span(NamedTuple):
    """Consecutive episodes of one split."""

    split: str
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.split}[{self.start}:{self.stop}]"

    @property
    def episodes(self) -> int:
        return self.stop - self.start

    def bisect(self, attempt: Callable[[Span], R], has_failed: Callable[[R], bool]) -> Iterator[tuple[Span, R]]:
        """What `attempt` makes of these episodes. Where it fails, they are halved until each bad one stands alone."""
        result = attempt(self)
        if self.episodes > 1 and has_failed(result):
            middle = (self.start + self.stop) // 2
            for half in (self._replace(stop=middle), self._replace(start=middle)):
                yield from half.bisect(attempt, has_failed)
        else:
            yield self, result


def parse_splits(expression: str, shard_lengths: Mapping[str, Sequence[int]]) -> list[Span]:
    """The episodes that `expression` picks, given how many each shard of each split holds."""
    spans = []
    for term in expression.split("+"):
        parts = _TERM.fullmatch(term.strip())
        if not parts:
            raise UsageError(f"cannot read the split {expression!r}. {_EXAMPLES}")
        name = parts["name"]
        if name == "all" and name not in shard_lengths:
            if parts["slice"] is not None:
                raise UsageError("'all' cannot be sliced. Slice each split, as in train[:5]+val[:5].")
            spans += [Span(split, 0, sum(lengths)) for split, lengths in shard_lengths.items()]
        elif name in shard_lengths:
            spans.append(Span(name, *_positions(term, parts["slice"] or ":", shard_lengths[name])))
        else:
            raise UsageError(f"no split {name!r}. {suggest(name, shard_lengths)}")
    spans = [span for span in spans if span.stop > span.start]
    if not spans:
        sizes = ", ".join(f"{name} has {sum(lengths)}" for name, lengths in shard_lengths.items())
        raise UsageError(f"the split {expression!r} holds no episodes ({sizes}). Choose a wider range.")
    return spans


def _positions(term: str, text: str, lengths: Sequence[int]) -> tuple[int, int]:
    bounds = [_BOUND.fullmatch(bound.strip()) if bound.strip() else "" for bound in text.split(":")]
    # As in TFDS, a unit on one bound holds for both: train[10:90%].
    units = {bound["unit"] for bound in bounds if isinstance(bound, re.Match) and bound["unit"]}
    if None in bounds or len(units) > 1 or len(bounds) > 2 or (len(bounds) == 1 and units != {"shard"}):
        raise UsageError(f"cannot read the split {term!r}. {_EXAMPLES}")
    unit = units.pop() if units else None
    total = sum(lengths)
    limit, what = {"%": (100, "percent"), "shard": (len(lengths), "shards"), None: (total, "episodes")}[unit]
    numbers = [float(b["number"].replace("_", "")) if isinstance(b, re.Match) else None for b in bounds]
    if len(numbers) == 1 and numbers[0] is not None:
        numbers.append(numbers[0] + 1 or None)

    def position(number: float | None, default: int) -> int:
        if number is None:
            return default
        if abs(number) > limit or (unit != "%" and number % 1):
            raise UsageError(f"the split {term!r} is out of range: it has {limit} {what}.")
        if unit == "shard":
            return sum(lengths[: int(number)])
        count = round(number * total / 100) if unit == "%" else int(number)
        return count + total if count < 0 else count

    return position(numbers[0], 0), position(numbers[1], total)
