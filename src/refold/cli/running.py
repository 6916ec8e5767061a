"""Run a rewrite and tell the user about it, for every command that writes a dataset."""

from __future__ import annotations

import sys
import time
from functools import partial
from typing import TYPE_CHECKING

from refold.cli.printing import duration_text, say, say_schema, say_table, size_text
from refold.cli.progress import show_progress
from refold.errors import counted

if TYPE_CHECKING:
    from refold.engines.base import Engine
    from refold.rewriting.job import Job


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
    skipped = f", {len(summary.skipped):,} skipped as bad" if summary.skipped else ""
    say_table(
        [
            (
                "episodes",
                f"{summary.kept:,} kept ({counted(summary.frames, 'frame')}), {summary.dropped:,} dropped{skipped}",
            ),
            ("size", f"{size_text(summary.bytes_before)} -> {size_text(summary.bytes_after)}"),
        ]
    )
    _report_steps(job)
    if summary.skipped:
        say("Skipped:")
        say_table([error] for error in summary.skipped)


def _report_steps(job: Job) -> None:
    from refold.rewriting.summary import describe_changes

    changes = list(describe_changes(job.plan, job.writer.stored))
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
