"""Rewrite a dataset with a recipe."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from refold.data.dataset import Dataset, Progress
from refold.engines import open_engine
from refold.engines.base import Engine, Worker
from refold.engines.tasks import index_huge_files
from refold.engines.threads import Threads
from refold.errors import DataError, UsageError, warn
from refold.formats import opening
from refold.formats.base import Written
from refold.formats.provenance import Provenance
from refold.recipe.mixture import Mixture
from refold.recipe.recipe import Recipe
from refold.rewriting.destination import Destination
from refold.rewriting.job import Job
from refold.rewriting.ledger import Ledger
from refold.rewriting.merging import merge
from refold.rewriting.planning import plan_job
from refold.rewriting.spool import Spool
from refold.rewriting.summary import Summary, describe_changes
from refold.rewriting.survey import remarks
from refold.rewriting.task import Order, Outcome, survey_task, write_task
from refold.rewriting.traces import save_traces
from refold.storage import PathLike, as_location


def rewrite(
    dataset: Dataset | PathLike | Sequence[Dataset | PathLike],
    dest: PathLike,
    recipe: Recipe | None = None,
    workers: int | None = None,
    *,
    engine: str = "local",
    address: str | None = None,
    to: str | None = None,
    fps: float | None = None,
    images: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    allow_loss: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Write `dataset` into the folder `dest`, changed by `recipe`. With none it copies. A list is merged.

    If it is interrupted, the same call resumes, and gives the same bytes for any number of `workers`.
    `progress(done, total)` is called with counts of source episodes, first with what an earlier run had done.
    `to` names the output format, by default the source's, and further options go to its writer.
    `fps` states the frame rate of a source that records none. `images` has LeRobot embed pictures, not encode video.
    `dest` may be a URL. `engine="ray"` runs on the cluster that `address` or RAY_ADDRESS names, or on a local Ray.
    """
    if isinstance(dataset, Mixture):
        raise UsageError("a mixture's weights have no meaning in a stored dataset. To merge datasets, pass a list.")
    sources: Any = dataset if isinstance(dataset, list | tuple) else [dataset]
    dataset = merge(
        [source if isinstance(source, Dataset) else opening.open_at_rate(fps, source) for source in sources]
    )
    options.update({"images": True} if images else {})
    if recipe is not None and not isinstance(recipe, Recipe):
        raise UsageError("`recipe` must be a Recipe. Make one with Recipe.load(path) or Recipe.from_dict(...).")
    with open_engine(engine, workers, address) as running:
        job = plan_job(
            dataset,
            as_location(dest),
            recipe or Recipe(),
            to=to,
            fps=fps,
            options=options,
            skip_bad=skip_bad,
            engine=running,
        )
        job.announce(allow_loss)
        return run_job(job, running, overwrite, progress, allow_loss)


def run_job(
    job: Job,
    engine: Engine,
    overwrite: bool,
    progress: Progress | None,
    allow_loss: bool = False,
    survey_progress: Progress | None = None,
) -> Summary:
    if engine.is_distributed:
        index_huge_files(job.dataset, job.tasks)
    engine.ship(job)  # Before an earlier output is removed, since it may fail.
    destination, ledger = Destination(job), Ledger(job)
    with destination.claim(overwrite, lambda: _survey(job, engine, ledger, allow_loss, survey_progress)) as finished:
        if finished:
            return _summary(job, finished, reused=len(job.dataset))
        if job.writer.NEEDS_SURVEY:
            ledger.arrange()
        ledger.recall_outcomes()
        reused = _episodes_in(job, ledger.outcomes)

        def on_outcome(order: Order, outcome: Outcome) -> None:
            destination.check_lock()
            ledger.mark(order, outcome)

        engine.run(job, write_task, ledger.open_orders(), on_outcome, _counter(job, reused, progress))
        record = _finish(job, destination, ledger.outcomes, None if engine.is_distributed else engine.workers)
    return _summary(job, record, reused)


def _episodes_in(job: Job, reports: Spool[Any]) -> int:
    return sum(task.span.episodes for task in job.tasks if reports.has(task.number))


def _counter(job: Job, done: int, progress: Progress | None) -> Callable[[int], None]:
    def count(episodes: int) -> None:
        nonlocal done
        done += episodes
        if progress:
            progress(done, len(job.dataset))

    count(0)
    return count


def _survey(job: Job, engine: Engine, ledger: Ledger, allow_loss: bool, progress: Progress | None) -> None:
    if job.writer.NEEDS_SURVEY:
        ledger.recall_surveys()
        unseen = (task for task in job.tasks if not ledger.surveys.has(task.number))
        count = _counter(job, _episodes_in(job, ledger.surveys), progress)
        engine.run(job, survey_task, unseen, ledger.note_survey, count)
        job.admit_losses(list(remarks(job.tasks, ledger.surveys, "losses")), allow_loss)
        for note in remarks(job.tasks, ledger.surveys, "notes"):
            warn(note)


def _finish(job: Job, destination: Destination, outcomes: Spool[Outcome], threads: int | None) -> Provenance:
    kept, frames, skipped, filled = 0, 0, [], set()
    frames_in = frames_skipped = 0
    for task, outcome in zip(job.tasks, outcomes, strict=True):
        kept, frames = kept + outcome.kept, frames + outcome.frames
        frames_in, frames_skipped = frames_in + outcome.frames_in, frames_skipped + outcome.frames_skipped
        skipped += outcome.skipped
        filled |= {task.span.split} if outcome.kept else set()
    total = len(job.dataset)
    if not kept:
        destination.abandon()
        if skipped and len(skipped) == total:
            raise DataError(f"all {total} episodes are bad, so nothing was written. The first: {skipped[0]}")
        if not total:
            raise DataError("the source holds no episodes, so nothing was written.")
        choosers = " or ".join(step.label for step in job.plan.steps if step.scope == "episode")
        raise UsageError(f"it keeps no episodes of the {total}, so nothing was written. Loosen it.", step=choosers)
    for split in job.dataset.splits:
        if split not in filled:
            warn(f"no episode of the split {split!r} is left, so the output has no such split.")
    reader = job.dataset.reader
    source = {"name": reader.name, "format": reader.format, "schema": job.dataset.schema.to_dict()}
    summary = {
        "kept": kept,
        "dropped": total - kept - len(skipped),
        "skipped": skipped,
        "frames": frames,
        "frames_dropped": frames_in - frames - frames_skipped,
        "frames_skipped": frames_skipped,
        "left_out": [each.what for each in reader.left_out],
        "episodes_left_out": sum(each.episodes for each in reader.left_out),
        "frames_left_out": sum(each.frames for each in reader.left_out),
        "bytes_before": sum(task.size for task in job.tasks),
    }
    renamed = {key: field.key for key, field in job.writer.stored.items() if key != field.key}
    history = [
        *map(dict, job.dataset.history),
        dataclasses.replace(job.record, source=source, renamed=renamed).to_dict(),
    ]
    written = outcomes.view(lambda outcome: outcome.written)
    Threads(threads).run(job, _gather, [written], lambda *_: None)
    finished = job.writer.finish(written)
    files = list(finished.files)
    if job.plan.stored_trace_keys:
        files += save_traces(job.folder, job.tasks, outcomes.view(lambda outcome: outcome.traces))
    return destination.commit(finished._replace(files=files), outcomes, history, summary)


def _gather(job: Job, written: Sequence[Written], worker: Worker) -> None:
    job.writer.gather(written, worker.parallel_map)


def _summary(job: Job, record: Provenance, reused: int) -> Summary:
    changes = dict(describe_changes(job.plan, job.writer))
    return Summary(**record.summary, changes=changes, left_for_loader=job.left_for_loader, reused=reused)
