"""Decide, for one camera, how each episode's video is made and where it goes.

An episode that starts between key frames needs the packets before it. Where its neighbours are kept too, all are
copied as one run, by the task that has the first of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Method = Literal["copy", "follow", "lossless", "encode"]
"""With `follow`, an earlier episode's copy has brought the packets along."""


class Stretch(NamedTuple):
    """Where an episode lies in a video of the source."""

    file: str
    signature: str
    first_frame: int
    start: int | None
    """The sample at which a copy could start with this episode, if there is one."""
    stop: int | None


class Footage(NamedTuple):
    """What the survey found of an episode on its own."""

    method: Method
    signature: str
    """Episodes with equal signatures can share a file."""
    stretch: Stretch | None = None


class Slot(NamedTuple):
    method: Method
    file: int
    start: int
    """The episode's first frame in the file."""
    frames: int
    """How many it adds to the file: its own, and those of the episodes that follow."""


class Entry(NamedTuple):
    task: int
    length: int
    footage: Footage


def allot(episodes: Iterable[Entry], shares_files: bool) -> Iterator[Slot]:
    """A slot for each episode."""
    file, start, owner = -1, 0, None
    for first, *others in _runs(episodes) if shares_files else ([entry] for entry in episodes):
        method, signature, stretch = first.footage
        if stretch and others:
            method, signature = "copy", stretch.signature
        if owner != (first.task, signature):
            file, start, owner = file + 1, 0, (first.task, signature)
        yield Slot(method, file, start, first.length + sum(entry.length for entry in others))
        start += first.length
        for entry in others:
            yield Slot("follow", file, start, 0)
            start += entry.length


def _runs(episodes: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Those that reach from one key frame to another without a gap come together, and any other comes alone."""
    run: list[Entry] = []
    file, next_frame, next_sample, whole = "", 0, 0, 0

    def ended() -> list[list[Entry]]:
        return [run[:whole]] * bool(whole) + [[entry] for entry in run[whole:]]

    for entry in episodes:
        stretch = entry.footage.stretch
        if not stretch or stretch.start is not None or (stretch.file, stretch.first_frame) != (file, next_frame):
            yield from ended()
            run, whole = [], 0
        if stretch and stretch.start is not None:
            file, next_frame, next_sample = stretch.file, stretch.first_frame, stretch.start
        elif not (stretch and run):
            yield [entry]
            continue
        run.append(entry)
        next_frame, next_sample = next_frame + entry.length, next_sample + entry.length
        if stretch.stop == next_sample:  # It is further where the file hides some samples in between.
            whole = len(run)  # It may go on, since a copy can stop at a key frame of an open group, but not start.
    yield from ended()
