"""The body of a rewrite's tasks. Every engine runs this same body, and may run it more than once."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refold.data.episode import Episode
from refold.data.splits import Span
from refold.engines.base import Worker
from refold.engines.tasks import Task
from refold.errors import DataError
from refold.formats.base import Written
from refold.rewriting.job import Job
from refold.rewriting.survey import Survey
from refold.rewriting.traces import record_trace
from refold.storage import FileInfo, Location


class Order(NamedTuple):
    """A task, with all that it must be told about the others."""

    task: Task
    kept: list[int] | None = None
    """After a survey: the episodes that it kept. None of these may be skipped any more."""
    skipped: list[str] | None = None
    arrangement: Any = None
    frames_in: int = 0
    frames_skipped: int = 0

    def __str__(self) -> str:
        return str(self.task)

    @classmethod
    def after(cls, task: Task, survey: Survey, arrangement: Any) -> Order:
        kept = [seen.position for seen in survey.kept]
        return cls(task, kept, survey.skipped, arrangement, survey.frames_in, survey.frames_skipped)


@dataclass
class Outcome:
    """What one task did."""

    files: dict[str, int] = field(default_factory=dict)
    """With their sizes."""
    facts: Any = None
    kept: int = 0
    frames: int = 0
    skipped: list[str] = field(default_factory=list)
    frames_in: int = 0
    """Of all its episodes in the source, skipped or not."""
    frames_skipped: int = 0
    traces: list[Any] = field(default_factory=list)
    """For each kept episode, what `refold invert` could not work out from the output. Usually nothing."""

    @property
    def written(self) -> Written:
        return Written(list(self.files), self.facts)

    def changed_among(self, found: Mapping[str, FileInfo]) -> list[str]:
        return [name for name, size in self.files.items() if name not in found or found[name].size != size]


def survey_task(job: Job, task: Task, worker: Worker) -> Survey:
    survey = Survey()

    def look(block: Span, episode: Episode) -> None:
        survey.add(block.start, len(episode), job.writer.survey(episode, job.skip_bad))

    for block in _visit(job, job.dataset.blocks(task.span, as_rows=False), look, job.skip_bad, survey):
        worker.count_episodes(block.episodes)
        worker.check()
    return survey


def write_task(job: Job, order: Order, worker: Worker) -> Outcome:
    outcome = Outcome(skipped=list(order.skipped or ()), frames_in=order.frames_in, frames_skipped=order.frames_skipped)

    def write(block: Span, episode: Episode) -> None:
        traces = [record_trace(episode, job.plan)] if job.plan.stored_trace_keys else []
        sink.add(episode)
        outcome.traces += traces
        outcome.kept += len(episode) if episode.is_rows else 1
        outcome.frames += len(episode)

    if job.run:
        job.check_claim()  # Sooner than the first file would.
    span = order.task.span
    blocks: Iterable[Span] = job.dataset.blocks(span, job.takes_rows)
    if order.kept is not None:
        blocks = (Span(span.split, position, position + 1) for position in order.kept)
        worker.count_episodes(span.episodes - len(order.kept))
    with job.writer.open(order.task, worker.parallel_map, order.arrangement) as sink:
        is_counted = order.kept is not None  # By the survey.
        for block in _visit(job, blocks, write, job.skip_bad and not is_counted, Outcome() if is_counted else outcome):
            worker.count_episodes(block.episodes)
            worker.check()
        names, outcome.facts = sink.close()
    outcome.files = dict(zip(names, job.folder.each(lambda name: _size(job.folder / name), names), strict=True))
    return outcome


def _size(file: Location) -> int:
    if (info := file.info()) is None:
        raise OSError(errno.ENOENT, "it has gone since it was written. Run the same command again", str(file))
    return info.size


def _visit(
    job: Job, blocks: Iterable[Span], use: Callable[[Span, Episode], None], skip_bad: bool, tally: Survey | Outcome
) -> Iterator[Span]:
    """Hand `use` what the plan makes of each block, and yield the block. `tally` gets what came in and was skipped."""
    lengths: dict[Span, int] = {}

    def run(block: Span, source: Episode) -> None:
        lengths[block] = len(source)
        if (episode := job.output_of(source)) is not None:
            use(block, episode)

    for block, fetched in job.dataset.fetch(blocks):
        for part, made in job.dataset.attempt(block, run, skip_bad, fetched):
            frames = lengths[part] if part in lengths else job.dataset.reader.stated_length(part.split, part.start)
            tally.frames_in += frames
            if isinstance(made, DataError):
                # By name alone, so that the record does not depend on where the source lies.
                made.place["file"] = getattr(made.place.get("file"), "name", None)
                tally.skipped.append(str(made))
                tally.frames_skipped += frames
        lengths.clear()
        yield block
