"""Merge the findings of a fault that repeats, and suggest a step that leaves the faulty data out."""

from __future__ import annotations

import dataclasses
import re
from array import array
from collections.abc import Iterator, Sequence

from refold.check.findings import CODES, SEVERITIES, Finding, Fix, runs

_LISTED_APART = {"error": 10, "warning": 3, "info": 1}
"""Up to so many occurrences of one code in one field stay findings of their own."""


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
        self.fix = max(filter(None, (self.fix, finding.fix)), key=lambda fix: fix.rank, default=None)
        if len(self.first) < _LISTED_APART["error"]:
            self.first.append(finding)
        for split, episodes in finding.episodes.items():
            self.episodes.setdefault(split, array("q")).extend(episodes)


class Collector:
    """Takes findings in the dataset's order, and merges those that repeat."""

    def __init__(self, total: int, noun: str, actions: Sequence[str]) -> None:
        """No fix will drop one of the `actions`."""
        self._total, self._noun, self._actions = total, noun, actions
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
        found = [*self._general.values(), *(one for group in self._groups.values() for one in self._merge(group))]
        return sorted(found, key=lambda finding: (SEVERITIES.index(finding.severity), [*CODES].index(finding.code)))

    def _merge(self, group: _Group) -> Iterator[Finding]:
        episodes = {split: sorted(set(numbers)) for split, numbers in group.episodes.items()}
        count, first = sum(map(len, episodes.values())), group.first[0]
        is_widespread = count > self._total / 2
        is_of_the_field = count == self._total > 1 and first.severity != "error" and first.code != "outlier"
        if count <= group.count <= _LISTED_APART[first.severity] and not is_of_the_field:
            yield from (self._with_fix(finding, is_widespread and count > 1, count) for finding in group.first)
            return
        if count == self._total:
            extent = f"all {count:,} {self._noun}s"
        else:
            places = "; ".join(f"{split} {_short_list(numbers)}" for split, numbers in episodes.items())
            extent = f"{count:,} of {self._total:,} {self._noun}s ({places})"
        evidence = re.sub(r"^[A-Z](?=[a-z]+ )", lambda start: start[0].lower(), first.message)
        message = f"In {extent}. In the first, {evidence}"
        merged = dataclasses.replace(
            first, message=message, episodes=episodes, can_filter=group.can_filter, fix=group.fix
        )
        yield self._with_fix(merged, is_widespread, count)

    def _with_fix(self, finding: Finding, is_widespread: bool, count: int) -> Finding:
        leave_out = CODES[finding.code].leave_out or ""
        is_everywhere = count == self._total
        if finding.fix or not finding.can_filter:
            return finding
        if (
            "field" in leave_out
            and (is_widespread or is_everywhere)
            and finding.field
            and finding.field not in self._actions
        ):
            return dataclasses.replace(finding, fix=Fix.of({"drop": {"keys": [finding.field]}}))
        if "episodes" in leave_out and not is_everywhere:
            listed = {split: runs(numbers) for split, numbers in finding.episodes.items()}
            return dataclasses.replace(finding, fix=Fix.of({"filter": {"episodes": listed, "exclude": True}}))
        return finding


def _short_list(numbers: Sequence[int], most: int = 8) -> str:
    listed = runs(numbers)
    return ", ".join(map(str, listed[:most])) + (", ..." if len(listed) > most else "")
