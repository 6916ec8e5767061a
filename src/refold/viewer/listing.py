"""The list of episodes, and what a check learns about each as it goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from refold.check.block import BlockResult
from refold.check.findings import CODES, Finding, Fix
from refold.check.values import time_series
from refold.data.dataset import Dataset
from refold.data.field import Role
from refold.data.schema import Schema
from refold.data.values import Array
from refold.viewer.templates import legible

_IDLE_SPEED = 0.05
_MOST_MARKS = 24
_MOST_FINDINGS = 150
_LONGEST_FIX = 20_000


class Listing:
    """An episode's position is its number among all that are shown."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._firsts = [0, *accumulate(span.episodes for span in dataset.spans)]
        self.rows: list[list[Any]] = []
        """Position, frames, task, idle share and jerkiness, in the order in which they became known."""
        self.flags: list[list[Any]] = []
        """Position and code, for each error and warning of an episode."""
        self.marks: dict[int, list[Finding]] = {}
        self._flagged: set[tuple[int, str]] = set()

    def place(self, position: int) -> tuple[str, int]:
        for first, span in zip(self._firsts, self.dataset.spans, strict=False):
            if 0 <= position - first < span.episodes:
                return span.split, span.start + position - first
        raise LookupError(position)

    def position(self, split: str | None, index: int | None) -> int | None:
        for first, span in zip(self._firsts, self.dataset.spans, strict=False):
            if span.split == split and index is not None and span.start <= index < span.stop:
                return first + index - span.start
        return None

    def stated(self) -> dict[str, Any]:
        """What the metadata says, which takes no episode to be read. Tasks are numbers into `texts`."""
        lengths, tasks, texts = list[int | None](), list[int](), {"": 0}
        by_split = {split: self.dataset.reader.listings(split) for split in self.dataset.splits}
        for split, start, stop in self.dataset.spans:
            listed = (by_split[split] or [])[start:stop]
            lengths += [own.frames for own in listed] or [1 if self.dataset.reader.has_rows else None] * (stop - start)
            tasks += [texts.setdefault(" · ".join(own.tasks), len(texts)) for own in listed] or [0] * (stop - start)
        return {"lengths": lengths, "tasks": tasks, "texts": [legible(text, 600) for text in texts]}

    def add(self, result: BlockResult, schema: Schema) -> None:
        for finding in result.findings:
            self.mark(finding)
        if not result.is_table:
            tasks = (text for field in schema.with_role("instruction") for text in result.words.get(field.key, ()))
            task = legible(" · ".join(dict.fromkeys(tasks)), 600)
            states, actions = (_numbers(result, schema, role) for role in ("state", "action"))
            idle, jerkiness = (
                idle_share(actions if states is None else states),
                jerk(states if actions is None else actions),
            )
            self.rows.append([self.position(*result.span[:2]), result.frames_in, task, idle, jerkiness])

    def mark(self, finding: Finding) -> None:
        if (position := self.position(finding.split, finding.episode)) is not None:
            marks = self.marks.setdefault(position, [])
            if len(marks) < _MOST_MARKS and not any(_spot(mark) == _spot(finding) for mark in marks):
                marks.append(finding)
        own = {} if finding.split is None or finding.episode is None else {finding.split: [finding.episode]}
        episodes = finding.episodes or own
        for split, indices in episodes.items() if finding.severity != "info" else ():
            for index in indices:
                flag = self.position(split, index), finding.code
                if flag[0] is not None and flag not in self._flagged:
                    self._flagged.add((flag[0], flag[1]))
                    self.flags.append(list(flag))

    def describe(self, finding: Finding) -> dict[str, Any]:
        return describe_finding(finding, self.position(finding.split, finding.episode))

    def describe_all(self, findings: list[Finding]) -> dict[str, Any]:
        return {
            "findings": [self.describe(finding) for finding in findings[:_MOST_FINDINGS]],
            "findingCount": len(findings),
        }

    def marks_of(self, position: int) -> Iterator[dict[str, Any]]:
        return (self.describe(_with_own_fix(mark)) for mark in list(self.marks.get(position, ())))


def describe_finding(finding: Finding, position: int | None) -> dict[str, Any]:
    fix = finding.fix
    return {
        "code": finding.code,
        "severity": finding.severity,
        "title": finding.title,
        "field": finding.field and legible(finding.field, 200),
        "message": legible(finding.message, 900),
        "position": position,
        "frame": finding.frame,
        "episodes": sum(map(len, finding.episodes.values())),
        "fix": fix
        and {"line": fix.line if len(fix.line) <= _LONGEST_FIX else None, "where": fix.where, "advice": fix.advice},
    }


def _with_own_fix(mark: Finding) -> Finding:
    """The check words a fix once for all episodes. On one episode's page, the fix is for that one."""
    if mark.fix or not mark.can_filter or "episodes" not in (CODES[mark.code].leave_out or ""):
        return mark
    return replace(mark, fix=Fix.of({"filter": {"episodes": {mark.split: [mark.episode]}, "exclude": True}}))


def _spot(finding: Finding) -> tuple[Any, ...]:
    return finding.code, finding.field, finding.frame


def _numbers(result: BlockResult, schema: Schema, role: Role) -> Array | None:
    matrices = [result.numbers[f.key] for f in time_series(schema, role) if f.key in result.numbers and not f.window]
    if not matrices or len(matrices[0]) < 3:
        return None
    return np.asarray(np.nan_to_num(np.concatenate(matrices, axis=1), posinf=0, neginf=0))


def idle_share(matrix: Array | None) -> float | None:
    """Of the frames in which nothing moves at a twentieth of the episode's brisk speed."""
    if matrix is None:
        return None
    speeds = np.abs(np.diff(matrix, axis=0)).max(axis=1)
    moving = np.sort(speeds[speeds > 0])
    return round(float(np.mean(speeds <= _IDLE_SPEED * moving[int(0.9 * len(moving))])), 3) if len(moving) else 1.0


def jerk(matrix: Array | None) -> float | None:
    """How much each step differs from the one before, for its size: 0 for a steady motion, and near 2 for a tremor."""
    if matrix is None:
        return None
    steps = np.diff(matrix, axis=0)
    size = np.abs(steps).sum()
    return round(float(np.abs(np.diff(steps, axis=0)).sum() / size), 3) if 0 < size < np.inf else 0.0
