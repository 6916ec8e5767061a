"""Rewrite a dataset with a recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refold.data.combining import merge
from refold.data.dataset import Dataset
from refold.data.errors import DataError, UsageError, warn
from refold.data.storage import Location, PathLike
from refold.data.workers import usable_cores
from refold.formats import opening
from refold.formats.base import Task
from refold.formats.provenance import Provenance
from refold.recipe.mixture import Mixture
from refold.recipe.recipe import Recipe
from refold.rewriting.destination import Destination, look_at
from refold.rewriting.job import Job, Outcome, refuse_overlap
from refold.rewriting.local import Crew
from refold.rewriting.summary import Summary, describe_changes
from refold.rewriting.survey import Survey, remarks
from refold.rewriting.traces import save_traces

Progress = Callable[[int, int], None]


def rewrite(
    dataset: Dataset | PathLike | Sequence[Dataset | PathLike],
    dest: PathLike,
    recipe: Recipe | None = None,
    workers: int | None = None,
    *,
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
    """
    if isinstance(dataset, Mixture):
        raise UsageError("a mixture's weights have no meaning in a stored dataset. To merge datasets, pass a list.")
    sources: Any = dataset if isinstance(dataset, list | tuple) else [dataset]
    dataset = merge([source if isinstance(source, Dataset) else opening.open(source) for source in sources])
    options.update({"images": True} if images else {})
    if recipe is not None and not isinstance(recipe, Recipe):
        raise UsageError("`recipe` must be a Recipe. Make one with Recipe.load(path) or Recipe.from_dict(...).")
    refuse_at_once(dataset, Location.of(dest))
    job = Job.of(dataset, Location.of(dest), recipe or Recipe(), to, fps, options=options, skip_bad=skip_bad)
    job.announce(allow_loss)
    return run_job(job, workers, overwrite, progress, allow_loss=allow_loss)


def refuse_at_once(dataset: Dataset, dest: Location) -> None:
    """What can be told about a destination before fitting, which may take long."""
    refuse_overlap(dataset, dest)
    look_at(dest)


def run_job(
    job: Job,
    workers: int | None,
    overwrite: bool,
    progress: Progress | None,
    episodes_at_once: int | None = None,
    allow_loss: bool = False,
) -> Summary:
    if workers is not None and workers < 1:
        raise UsageError(f"the number of workers is {workers}. Choose 1 or more.")
    workers, total = workers or usable_cores(), len(job.dataset)
    destination = Destination(job)
    surveys: dict[int, Survey] = {}

    def prepare() -> None:
        surveys.update(destination.earlier_surveys())
        unseen = [task for task in job.tasks if task.number not in surveys]
        crew = Crew(workers)
        crew.run(lambda task: surveys.update({task.number: job.survey(task, crew)}), unseen, episodes_at_once)
        ordered = [surveys[task.number] for task in job.tasks]
        job.admit_losses(list(remarks(job.tasks, ordered, "losses")), allow_loss)
        for note in remarks(job.tasks, ordered, "notes"):
            warn(note)

    with destination.claim(overwrite, prepare if job.writer.SURVEYS else None) as finished:
        if finished:
            return _summary(job, finished, reused=total)
        if surveys:
            destination.arrange([surveys[task.number] for task in job.tasks])
        outcomes = {task.number: outcome for task in job.tasks if (outcome := destination.finished_outcome(task))}
        pending = [task for task in job.tasks if task.number not in outcomes]
        reused = total - sum(task.span.stop - task.span.start for task in pending)
        done = 0

        def on_episode(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(done, total)

        def run(task: Task) -> None:
            outcomes[task.number] = job.run(task, crew, surveys.get(task.number))
            destination.mark(task, outcomes[task.number])

        on_episode(reused)
        crew = Crew(workers, on_episode)
        crew.run(run, pending, episodes_at_once)
        record = _finish(job, destination, [outcomes[task.number] for task in job.tasks], workers)
    return _summary(job, record, reused)


def _finish(job: Job, destination: Destination, outcomes: Sequence[Outcome], workers: int) -> Provenance:
    kept = sum(outcome.kept for outcome in outcomes)
    skipped = [error for outcome in outcomes for error in outcome.skipped]
    total = len(job.dataset)
    if not kept:
        destination.abandon()
        if skipped and len(skipped) == total:
            raise DataError(f"all {total} episodes are bad, so nothing was written. The first: {skipped[0]}")
        if not total:
            raise DataError("the source holds no episodes, so nothing was written.")
        choosers = " or ".join(step.label for step in job.plan.steps if step.scope == "episode")
        raise UsageError(f"it keeps no episodes of the {total}, so nothing was written. Loosen it.", step=choosers)
    filled = {task.span.split for task, outcome in zip(job.tasks, outcomes, strict=True) if outcome.kept}
    for split in job.dataset.splits:
        if split not in filled:
            warn(f"no episode of the split {split!r} is left, so the output has no such split.")
    reader = job.dataset.reader
    source = {"name": reader.name, "format": reader.format, "schema": job.dataset.schema.to_dict()}
    summary = {
        "kept": kept,
        "dropped": total - kept - len(skipped),
        "skipped": skipped,
        "frames": sum(outcome.frames for outcome in outcomes),
        "bytes_before": sum(task.size for task in job.tasks),
    }
    renamed = {key: field.key for key, field in job.writer.stored.items() if key != field.key}
    entry = {**job.record, "source": source, **({"renamed": renamed} if renamed else {})}
    history = [*map(dict, job.dataset.history), entry]
    written, crew = [outcome.written for outcome in outcomes], Crew(workers)
    crew.run(lambda all_written: job.writer.gather(all_written, crew.spread), [written])
    finished = job.writer.finish(written)
    traces = [(task.span.split, outcome.traces) for task, outcome in zip(job.tasks, outcomes, strict=True)]
    files = [*finished.files, *save_traces(job.folder, traces)]
    return destination.commit(finished._replace(files=files), history, summary)


def _summary(job: Job, record: Provenance, reused: int) -> Summary:
    changes = dict(describe_changes(job.plan, job.writer.stored))
    return Summary(**record.summary, changes=changes, left_for_loader=job.left_for_loader, reused=reused)
