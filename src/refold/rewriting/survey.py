"""The phase before writing, for a format that numbers its episodes and frames without gaps.

It settles which episodes are kept and how long each is, so that the tasks can then be written in any order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from refold.engines.tasks import Task
from refold.errors import listing
from refold.formats.base import EpisodeSurvey, KeptEpisode


@dataclass
class Survey:
    """What one task's episodes turned out to be. It is JSON, so that a resumed run need not look again."""

    kept: list[KeptEpisode] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    frames_in: int = 0
    frames_skipped: int = 0
    notes: dict[str, list[int]] = field(default_factory=dict)
    """Each with the episodes that it is true of."""
    losses: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.kept = [KeptEpisode(*episode) for episode in self.kept]

    def add(self, index: int, length: int, found: EpisodeSurvey) -> None:
        if found.is_held:
            self.kept.append(KeptEpisode(index, length, found.facts))
        for remarks, texts in ((self.notes, found.notes), (self.losses, found.losses)):
            for text in texts:
                remarks.setdefault(text, []).append(index)


def remarks(tasks: Sequence[Task], surveys: Sequence[Survey], kind: Literal["notes", "losses"]) -> Iterator[str]:
    """Each once, naming its episodes."""
    episodes: dict[tuple[str, str], list[int]] = {}
    for task, survey in zip(tasks, surveys, strict=True):
        for text, indices in getattr(survey, kind).items():
            episodes.setdefault((task.span.split, text), []).extend(indices)
    for (split, text), indices in episodes.items():
        yield f"split {split!r}, episode{'s' * (len(indices) > 1)} {listing(indices, 8)}: {text}"
