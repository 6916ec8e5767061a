"""What a check can find, and how a finding is told."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import yaml

from refold.errors import Cause, MetadataError, RefoldError, describe_place

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


class Code(NamedTuple):
    severity: Severity
    title: str
    leave_out: Literal["episodes", "episodes or field", "field"] | None = None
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
    "checkpoint-mismatch": Code("error", "Does not fit the checkpoint"),
    "far-outside-training": Code("error", "Far outside what training saw"),
    "checkpoint-differs": Code("warning", "Differs from the checkpoint's data"),
    "outside-training": Code("warning", "Outside what training saw"),
    "black-camera": Code("warning", "Black camera", "episodes or field"),
    "constant-camera": Code("warning", "Camera shows one flat colour", "episodes or field"),
    "frozen-camera": Code("warning", "Frozen camera", "episodes or field"),
    "constant-dimension": Code("warning", "Constant dimension"),
    "outlier": Code("warning", "Outlier", "episodes"),
    "quaternion-not-unit": Code("warning", "Quaternion is not of unit length", "episodes"),
    "quaternion-sign-flip": Code("warning", "Quaternion changes sign"),
    "action-copies-state": Code("warning", "Action copies the state", "episodes"),
    "idle-start": Code("warning", "Idle start"),
    "idle-end": Code("warning", "Idle end"),
    "empty-instruction": Code("warning", "Empty instruction", "episodes or field"),
    "empty-episode": Code("warning", "Episode has no frames", "episodes"),
    "missing-values": Code("warning", "Missing values", "episodes or field"),
    "duplicate-episode": Code("warning", "Duplicate episode", "episodes"),
    "split-leak": Code("warning", "Episode is in two splits", "episodes"),
    "stale-statistics": Code("warning", "Stored statistics disagree"),
    "zero-deviation": Code("warning", "A camera's stored deviation is zero"),
    "normalises-too-large": Code("warning", "Normalised values are too large"),
    "irregular-source": Code("warning", "The source is irregular"),
    "values-clipped": Code("warning", "Values are clipped"),
    "text-truncated": Code("warning", "Text is truncated"),
    "tokens-barely-used": Code("warning", "Token range is barely used"),
    "image-enlarged": Code("warning", "Images are enlarged"),
    "recipe-warning": Code("warning", "A step warns"),
    "undeclared-quaternion": Code("info", "Names suggest a quaternion"),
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
    rank: tuple[float, ...] = ()
    """Ranks the fixes for one fault in several episodes. The greatest fixes them all."""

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
        if is_of_one_episode and place.get("episode") is not None and not can_filter and "--skip-bad" not in message:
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


def runs(numbers: Sequence[int]) -> list[int | str]:
    """Rising numbers as `filter` lists them: [0, 4, "10..19"]."""
    listed: list[int | str] = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [int(number) for _, number in pairs]
        listed += run if len(run) < 3 else [f"{run[0]}..{run[-1]}"]
    return listed
