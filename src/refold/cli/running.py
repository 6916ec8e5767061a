"""Run a rewrite and tell the user about it, for every command that writes a dataset."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from refold.cli.printing import say, say_schema, say_table
from refold.errors import counted
from refold.utils.progress import duration_text, show_progress, size_text

if TYPE_CHECKING:
    from refold.engines.base import Engine
    from refold.rewriting.job import Job
    from refold.rewriting.summary import Summary


def run_and_report(job: Job, engine: Engine, overwrite: bool, dry_run: bool = False, allow_loss: bool = False) -> None:
    from refold.rewriting.rewrite import run_job

    if dry_run:
        _report_dry_run(job, None if engine.is_distributed else engine.workers)
        return
    began = time.monotonic()
    try:
        with show_progress() as progress:
            summary = run_job(job, engine, overwrite, progress, allow_loss, partial(progress, phase="counting"))
    except KeyboardInterrupt:
        say("Stopped. The same command resumes.", sys.stderr)
        raise
    if summary.reused == len(job.dataset):
        say(f"{job.folder} is complete: an earlier run had done this work.")
    else:
        resumed = f", resuming after {counted(summary.reused, 'episode')}" if summary.reused else ""
        say(f"Wrote {job.folder} in {duration_text(time.monotonic() - began)}{resumed}.")
    size = f"{size_text(summary.bytes_before)} -> {size_text(summary.bytes_after)}"
    say_table([*_counts(summary), ("size", size)])
    _report_steps(job)
    for heading, lines in (("Skipped:", summary.skipped), ("Left out by the reader:", summary.left_out)):
        if lines:
            say(heading)
            say_table([line] for line in lines)


def _counts(summary: Summary) -> Iterator[tuple[str, str]]:
    """What came in, and what became of it."""

    def rest(skipped: int, left_out: int) -> str:
        return f", {skipped:,} skipped as bad" * bool(skipped) + f", {left_out:,} left out by the reader" * bool(
            left_out
        )

    if summary.frames_in is not None:
        yield "source", f"{counted(summary.episodes_in, 'episode')} ({counted(summary.frames_in, 'frame')})"
    kept = f"{summary.kept:,} kept ({counted(summary.frames, 'frame')}), {summary.dropped:,} dropped"
    yield "episodes", kept + rest(len(summary.skipped), summary.episodes_left_out)
    if (dropped := summary.frames_dropped) is not None:
        changed = f"{dropped:,} dropped" if dropped >= 0 else f"{-dropped:,} of them added"
        yield "frames", f"{summary.frames:,} written, {changed}" + rest(summary.frames_skipped, summary.frames_left_out)


def _report_steps(job: Job) -> None:
    from refold.rewriting.summary import describe_changes

    changes = list(describe_changes(job.plan, job.writer))
    say("Fields changed:" if changes else "Fields changed: none")
    say_table(changes)
    if job.left_for_loader:
        say(f"Left for the loader: {', '.join(job.left_for_loader)}")


def _report_dry_run(job: Job, workers: int | None) -> None:
    from refold.rewriting.estimate import estimate

    for title, schema in (("Before:", job.dataset.schema), ("After:", job.writer.recorded_schema())):
        say(title)
        say_schema(schema)
    _report_steps(job)
    guess = estimate(job, workers)
    say(f"Estimated from {counted(guess.sampled, 'episode')}:")
    say_table(
        [
            ("episodes", f"about {guess.kept:,} of {len(job.dataset):,} kept"),
            ("size", f"{size_text(guess.bytes_before)} -> about {size_text(guess.bytes_after)}"),
            ("time", f"about {duration_text(guess.seconds)} with {counted(guess.workers, 'worker')}"),
        ]
    )
    say("This was a dry run: nothing was written.")
