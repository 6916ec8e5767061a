"""What a check can find, and how many sightings of one fault become few findings."""

from __future__ import annotations

import dataclasses
import math
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import yaml

from refold.data.errors import Cause, MetadataError, RefoldError, describe_place

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_LISTED_APART = {"error": 10, "warning": 3, "info": 1}


class Code(NamedTuple):
    severity: Severity
    title: str
    mend: Literal["episodes", "episodes or field", "field"] | None = None
    """What a recipe can leave out to be rid of it. Given the choice, it is the field if most episodes are affected."""


CODES: Mapping[str, Code] = {
    "bad-checksum": Code("error", "Wrong checksum"),
    "unreadable": Code("error", "Cannot be read", "episodes"),
    "undecodable-frame": Code("error", "Frame cannot be decoded", "episodes or field"),
    "metadata-mismatch": Code("error", "Data contradicts its metadata", "episodes or field"),
    "video-out-of-step": Code("error", "Rows and video are out of step", "episodes or field"),
    "timestamp-gap": Code("error", "Gap in the time stamps", "episodes"),
    "not-finite": Code("error", "NaN or infinity", "episodes or field"),
    "recipe-fails": Code("error", "The recipe fails", "episodes"),
    "black-camera": Code("warning", "Black camera", "episodes or field"),
    "constant-camera": Code("warning", "Camera shows one flat colour", "episodes or field"),
    "frozen-camera": Code("warning", "Frozen camera", "episodes or field"),
    "constant-dimension": Code("warning", "Constant dimension"),
    "outlier": Code("warning", "Outlier", "episodes"),
    "action-copies-state": Code("warning", "Action copies the state", "episodes"),
    "idle-start": Code("warning", "Idle start"),
    "idle-end": Code("warning", "Idle end"),
    "empty-instruction": Code("warning", "Empty instruction", "episodes or field"),
    "empty-episode": Code("warning", "Episode has no frames", "episodes"),
    "missing-values": Code("warning", "Missing values", "episodes or field"),
    "duplicate-episode": Code("warning", "Duplicate episode", "episodes"),
    "split-leak": Code("warning", "Episode is in two splits", "episodes"),
    "stale-statistics": Code("warning", "Stored statistics disagree"),
    "irregular-source": Code("warning", "The source is irregular"),
    "values-clipped": Code("warning", "Values are clipped"),
    "text-truncated": Code("warning", "Text is truncated"),
    "tokens-barely-used": Code("warning", "Token range is barely used"),
    "image-enlarged": Code("warning", "Images are enlarged"),
    "recipe-warning": Code("warning", "A step warns"),
    "round-trip-error": Code("info", "Round-trip error"),
    "no-inverse": Code("info", "Step has no inverse"),
}

_CODE_OF_DAMAGE: Mapping[Cause | None, str] = {
    "checksum": "bad-checksum",
    "undecodable": "undecodable-frame",
    "mismatch": "metadata-mismatch",
    "out of step": "video-out-of-step",
}


class Fix(NamedTuple):
    line: str
    """One step, as a recipe file or `-t` takes it."""
    where: str = "prepare"
    """The section to add it to, or the label of the step that it replaces."""
    reach: tuple[float, ...] = ()
    """Of the lines for one fault in several episodes, that with the greatest mends them all."""

    @classmethod
    def of(cls, step: Mapping[str, Any], where: str = "prepare") -> Fix:
        text = yaml.safe_dump(dict(step), default_flow_style=True, sort_keys=False, width=math.inf)
        return cls(text.strip()[1:-1], where)

    @property
    def advice(self) -> str:
        return f"add to {self.where}" if self.where in ("prepare", "transforms") else f"replace {self.where} with"


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    split: str | None = None
    episode: int | None = None
    field: str | None = None
    frame: int | None = None
    fix: Fix | None = None
    episodes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    """All that are affected, by split. The place is that of the first."""
    is_expected: bool = False
    """It is worth knowing, but no cause for a warning."""
    can_filter: bool = True
    """False where `filter` would not help: the episode does not open, or not all affected episodes are known."""
    is_total: bool = False
    """Its message already sums up the whole dataset."""

    @classmethod
    def of_error(cls, error: RefoldError, *, can_filter: bool = True) -> Finding:
        place = error.place
        code = _CODE_OF_DAMAGE.get(error.cause, "recipe-fails" if place.get("step") else "unreadable")
        where = {name: place.get(name) for name in ("file", "line", "step")}
        message = str(RefoldError(error.message, **where))
        is_of_one_episode = not isinstance(error, MetadataError)
        if is_of_one_episode and place.get("episode") is not None and not can_filter:
            message += " `refold run --skip-bad` leaves it out."
        named: dict[str, Any] = {name: place.get(name) for name in ("split", "episode", "field", "frame")}
        return cls(code, message, **named, can_filter=can_filter and is_of_one_episode)

    @property
    def severity(self) -> Severity:
        return "info" if self.is_expected else CODES[self.code].severity

    @property
    def title(self) -> str:
        return CODES[self.code].title

    @property
    def place(self) -> str:
        return describe_place(split=self.split, episode=self.episode, field=self.field, frame=self.frame)

    def to_dict(self) -> dict[str, Any]:
        named = ("code", "severity", "split", "episode", "field", "frame", "message")
        return {
            **{name: getattr(self, name) for name in named},
            "fix": self.fix and self.fix.line,
            "fix_in": self.fix and self.fix.where,
            "episodes": {split: list(episodes) for split, episodes in self.episodes.items()},
        }


def tally(findings: Sequence[Finding]) -> dict[Severity, int]:
    return {severity: sum(finding.severity == severity for finding in findings) for severity in SEVERITIES}


class _Group:
    """One code in one field. Past its first few findings it keeps only the episodes' numbers."""

    def __init__(self) -> None:
        self.first: list[Finding] = []
        self.count = 0
        self.episodes: dict[str, array[int]] = {}
        self.can_filter = True
        self.fix: Fix | None = None

    def add(self, finding: Finding) -> None:
        self.count += 1
        self.can_filter &= finding.can_filter
        self.fix = max(filter(None, (self.fix, finding.fix)), key=lambda fix: fix.reach, default=None)
        if len(self.first) < _LISTED_APART["error"]:
            self.first.append(finding)
        for split, episodes in finding.episodes.items():
            self.episodes.setdefault(split, array("q")).extend(episodes)


class Collector:
    """Takes findings in the dataset's order, and folds those that repeat."""

    def __init__(self, total: int, noun: str) -> None:
        self._total, self._noun = total, noun
        self._groups: dict[tuple[str, str | None], _Group] = {}
        self._general: dict[tuple[str, str | None, str], Finding] = {}

    def add(self, finding: Finding) -> None:
        if finding.split is None or finding.episode is None or finding.is_total:
            self._general.setdefault((finding.code, finding.field, finding.message), finding)
            return
        finding = dataclasses.replace(finding, episodes=finding.episodes or {finding.split: [finding.episode]})
        self._groups.setdefault((finding.code, finding.field), _Group()).add(finding)

    @property
    def has_damage(self) -> bool:
        codes = [key[0] for key in self._groups] + [key[0] for key in self._general]
        return any(CODES[code].severity == "error" for code in codes)

    def findings(self) -> list[Finding]:
        found = [*self._general.values(), *(one for group in self._groups.values() for one in self._fold(group))]
        return sorted(found, key=lambda finding: (SEVERITIES.index(finding.severity), [*CODES].index(finding.code)))

    def _fold(self, group: _Group) -> Iterator[Finding]:
        episodes = {split: sorted(set(numbers)) for split, numbers in group.episodes.items()}
        count, first = sum(map(len, episodes.values())), group.first[0]
        is_widespread = count > self._total / 2
        is_of_the_field = count == self._total > 1 and first.severity != "error" and first.code != "outlier"
        if count <= group.count <= _LISTED_APART[first.severity] and not is_of_the_field:
            yield from (self._with_fix(finding, is_widespread and count > 1, count) for finding in group.first)
            return
        places = "; ".join(f"{split} {_short_list(numbers)}" for split, numbers in episodes.items())
        extent = (
            f"all {count:,} {self._noun}s" if count == self._total else f"{count:,} of {self._total:,} {self._noun}s"
        )
        extent += "" if count == self._total else f" ({places})"
        evidence = re.sub(r"^[A-Z](?=[a-z]+ )", lambda start: start[0].lower(), first.message)
        message = f"In {extent}. In the first, {evidence}"
        folded = dataclasses.replace(
            first, message=message, episodes=episodes, can_filter=group.can_filter, fix=group.fix
        )
        yield self._with_fix(folded, is_widespread, count)

    def _with_fix(self, finding: Finding, is_widespread: bool, count: int) -> Finding:
        mend = CODES[finding.code].mend or ""
        is_everywhere = count == self._total
        if finding.fix or not finding.can_filter:
            return finding
        if "field" in mend and (is_widespread or is_everywhere) and finding.field and not is_action(finding.field):
            return dataclasses.replace(finding, fix=Fix.of({"drop": {"keys": [finding.field]}}))
        if "episodes" in mend and not is_everywhere:
            listed = {split: runs(numbers) for split, numbers in finding.episodes.items()}
            return dataclasses.replace(finding, fix=Fix.of({"filter": {"episodes": listed, "exclude": True}}))
        return finding


def is_action(key: str) -> bool:
    return re.match(r"actions?($|[/._])", key) is not None


def runs(numbers: Sequence[int]) -> list[int | str]:
    """Rising numbers as `filter` lists them: [0, 4, "10..19"]."""
    listed: list[int | str] = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [int(number) for _, number in pairs]
        listed += run if len(run) < 3 else [f"{run[0]}..{run[-1]}"]
    return listed


def _short_list(numbers: Sequence[int], most: int = 8) -> str:
    listed = runs(numbers)
    return ", ".join(map(str, listed[:most])) + (", ..." if len(listed) > most else "")
