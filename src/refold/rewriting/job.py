"""One rewrite, checked and ready to run, and the body of its tasks. Every engine runs this same body."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

from refold._version import __version__
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.errors import DataError, MetadataError, UsageError, located, suggest, warn
from refold.data.fingerprint import fingerprint
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.data.storage import Location
from refold.formats.base import FORMATS, Output, Task, Writer, Written
from refold.formats.provenance import TRACE_FILE
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.rewriting.survey import Survey
from refold.rewriting.tasks import plan_tasks
from refold.rewriting.traces import record_trace
from refold.transforms.ops import Move
from refold.transforms.split import Split

T = TypeVar("T")
R = TypeVar("R")


class Alone:
    """What a task may ask of the engine that runs it, answered as by a single worker."""

    def spread(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return [function(item) for item in items]

    def check(self) -> None:
        """Raises once the run is to stop, after another task's error or Ctrl-C."""

    def count_episodes(self, count: int) -> None:
        pass


@dataclass
class Outcome:
    """What one task did."""

    files: dict[str, int] = field(default_factory=dict)
    """With their sizes."""
    facts: Any = None
    kept: int = 0
    frames: int = 0
    skipped: list[str] = field(default_factory=list)
    traces: list[Any] = field(default_factory=list)
    """For each kept episode, what `refold invert` could not work out from the output. Usually nothing."""

    @property
    def written(self) -> Written:
        return Written(list(self.files), self.facts)


@dataclass(frozen=True, eq=False)
class Job:
    """Making one checks everything that can be checked without reading or writing data."""

    dataset: Dataset
    folder: Location
    plan: Plan
    """The steps that are applied."""
    format: str
    record: Mapping[str, Any]
    """This rewrite's entry in the history, less what describes the source."""
    code: str = ""
    """A fingerprint of the user's own transforms, which the recipe names but does not hold."""
    options: Mapping[str, Any] = field(default_factory=dict)
    skip_bad: bool = False
    left_for_loader: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, dataset: Dataset, folder: Location, recipe: Recipe, to: str | None, fps: float | None = None, **rest: Any
    ) -> Job:
        """`fps` is the source's frame rate, for one that records none."""
        refuse_overlap(dataset, folder)
        source = dataset = _at_rate(dataset, fps)
        for listed in recipe.steps:
            if isinstance(listed.transform, Split):
                with located(step=listed.label):
                    dataset = listed.transform.regroup(dataset)
        recipe, whole = fitted_plan(recipe, dataset, rest.get("skip_bad", False))
        plan = whole.storable_prefix()
        if fps is not None and not any(math.isclose(fps, s.fps or 0, rel_tol=1e-4) for s in (plan.input, plan.schema)):
            raise UsageError(
                f"--fps is {fps:g}, but the source is recorded at {plan.input.fps:g} fps. "
                f"Leave it out, or lower the rate with -t 'subsample: {{fps: {fps:g}}}'."
            )
        for step in plan.steps:
            with located(step=step.label):
                for op in step.ops:
                    op.check(source)
        record = {"recipe": recipe.to_dict(as_record=True), "applied": len(plan.steps)}
        left = tuple(step.label for step in whole.steps[len(plan.steps) :])
        used = [code for step in recipe.steps for code in step.transform.code()]
        own = [code for code in used if not str(getattr(code, "__module__", "")).startswith("refold.")]
        code = fingerprint([_source_code(each) for each in own]) if own else ""
        return cls(dataset, folder, plan, to or dataset.reader.written_as, record, code, left_for_loader=left, **rest)

    @property
    def patterns(self) -> list[str]:
        """Globs that cover every file that it may write, `refold.json` aside."""
        return [*self.writer.patterns, TRACE_FILE]

    @cached_property
    def tasks(self) -> list[Task]:
        return plan_tasks(self.dataset)

    @cached_property
    def writer(self) -> Writer:
        writer_class = FORMATS[self.format]().writer()
        for name in self.options:
            if name not in writer_class.OPTIONS:
                raise UsageError(
                    f"the format {self.format} has no option {name!r}. {suggest(name, writer_class.OPTIONS)}"
                )
        reader = self.dataset.reader
        whole = Dataset(reader).spans == self.dataset.spans and len(reader.sources) == 1
        is_copy = whole and all(step.section == "fields" for step in self.plan.steps)
        computed = {key for key, lineage in self.plan.lineage.items() if lineage.computed_by}
        return writer_class(Output(self.dataset, self.schema, self.folder, self.tasks, self.options, is_copy, computed))

    @cached_property
    def conflicts(self) -> dict[str, str]:
        """The output fields that merged sources cannot share, each with the reason."""
        found = {}
        for key, output in self.plan.schema.items():
            for source in sorted(self.plan.lineage[key].inputs) if key in self.plan.lineage else [key]:
                conflict = self.dataset.reader.conflicts.get(source)
                if conflict and (not conflict.is_of_size or (output.is_picture and output.is_ragged)):
                    found[key] = f"{key}{f', from {source}' * (key != source)}: {conflict.reason}"
        return found

    @cached_property
    def schema(self) -> Schema:
        """What the writer is given."""
        return Move(drop=list(self.conflicts)).reshape(self.plan.schema) if self.conflicts else self.plan.schema

    @cached_property
    def takes_rows(self) -> bool:
        """Whether a table's rows go through many at a time."""
        return self.writer.TAKES_ROWS and self.plan.takes_rows and not self.plan.stored_trace_keys

    def announce(self, allow_loss: bool, about_storage: bool = True) -> None:
        """Say what the user should know before any work starts, and stop if data would be lost unasked."""
        redone = FORMATS[self.format]().writer().REDOES if self.format.startswith(self.dataset.reader.format) else ()
        differences = [text for key, text in self.conflicts.items() if key not in redone]
        _admit("the sources differ in these fields", differences, allow_loss)
        self.admit_losses(self.writer.losses, allow_loss)
        for note in (*self.plan.notes(about_storage=about_storage), *self.writer.notes):
            warn(note)
        if not self.skip_bad:
            self.dataset.check_files()

    def admit_losses(self, losses: Sequence[str], allow_loss: bool) -> None:
        _admit(f"{self.format} cannot hold all of this dataset", losses, allow_loss)

    @cached_property
    def identity(self) -> str:
        """What is asked for, whatever the content of the source's data files."""
        asked = [
            self.record,
            self.format,
            dict(self.options),
            self.dataset.spans,
            self.dataset.schema.to_dict(),
        ]
        return fingerprint(asked)

    def stamp(self, task: Task) -> str:
        """Everything that a task's bytes depend on. Its marker counts only while this is the same."""
        inputs = [self.dataset.reader.files.get(name) for name in task.files]
        return fingerprint([self.identity, self.code, __version__, task, len(self.tasks), inputs])

    def survey(self, task: Task, worker: Alone) -> Survey:
        survey = Survey()

        def look(block: Span, episode: Episode) -> None:
            survey.add(block.start, len(episode), self.writer.look(episode, self.skip_bad))

        for block in self.dataset.blocks(task.span, as_rows=False):
            worker.check()
            self._visit(block, look, survey.skipped if self.skip_bad else None)
        return survey

    def run(self, task: Task, worker: Alone, survey: Survey | None = None) -> Outcome:
        """After a survey it writes the episodes that were kept there, and can skip none of them."""
        outcome = Outcome(skipped=list(survey.skipped) if survey else [])
        kept = {seen.position for seen in survey.kept} if survey else ()

        def write(block: Span, episode: Episode) -> None:
            traces = [record_trace(episode, self.plan)] if self.plan.stored_trace_keys else []
            sink.add(episode)
            outcome.traces += traces
            outcome.kept += len(episode) if episode.is_rows else 1
            outcome.frames += len(episode)

        with self.writer.open(task, worker.spread) as sink:
            for block in self.dataset.blocks(task.span, self.takes_rows):
                worker.check()
                if survey is None or block.start in kept:
                    self._visit(block, write, outcome.skipped if self.skip_bad and survey is None else None)
                worker.count_episodes(block.stop - block.start)
            names, outcome.facts = sink.close()
        outcome.files = {name: info.size for name in names if (info := (self.folder / name).info())}
        return outcome

    def _visit(self, block: Span, use: Callable[[Span, Episode], None], skipped: list[str] | None) -> None:
        """Hand `use` what the plan makes of a block. A bad episode is listed in `skipped`, or without it raises."""
        try:
            source = self.dataset.block(block)
            with located(**source.place):
                if (episode := self.plan.run(source)) is not None:
                    use(block, episode.with_columns(episode.columns, self.schema))
        except MetadataError:
            raise
        except DataError as error:
            if block.stop - block.start > 1:  # Halving finds the row to name, or to skip.
                middle = (block.start + block.stop) // 2
                self._visit(block._replace(stop=middle), use, skipped)
                self._visit(block._replace(start=middle), use, skipped)
            elif skipped is not None:
                # By name alone, so that the record does not depend on where the source lies.
                error.place["file"] = getattr(error.place.get("file"), "name", None)
                skipped.append(str(error))
            else:
                raise


def _admit(heading: str, losses: Sequence[str], allow_loss: bool) -> None:
    if losses and not allow_loss:
        items = "".join(f"\n  - {loss}" for loss in losses)
        raise UsageError(f"{heading}:{items}\nDrop these, or pass --allow-loss.")
    for loss in losses:
        warn(f"lost: {loss}")


def _at_rate(dataset: Dataset, fps: float | None) -> Dataset:
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise UsageError(f"--fps is {fps!r}. Give the number of frames per second, such as 10.")
    return dataset.at_rate(float(fps)) if fps and dataset.schema.fps is None else dataset


def fitted_plan(recipe: Recipe, dataset: Dataset, skip_bad: bool = False) -> tuple[Recipe, Plan]:
    for entry in dataset.history:
        stored = [step for section in ("prepare", "transforms") for step in entry["recipe"].get(section, ())]
        applied = (
            stored[: entry["applied"] - ("fields" in entry["recipe"])] if "undid" not in dataset.history[-1] else []
        )
        for step in recipe.steps:
            if step.transform.changes_units and step.transform.to_record() in applied:
                warn(f"{step.label}: the source has been through this step already, and gets it a second time.")
    if recipe.needs_fitting:
        # A rewrite applies every step that it is given, so each is fitted to the data as it is now.
        as_it_is = copy.copy(dataset)
        as_it_is.history = ()
        recipe = recipe.fit(as_it_is, skip_bad=skip_bad)
    return recipe, recipe.plan_quietly(dataset.schema)


def refuse_overlap(dataset: Dataset, dest: Location) -> None:
    readers = (dataset.reader, *dataset.reader.sources)
    places = (place for r in readers for place in ((r.location, r.folder) if r.location.is_folder() else (r.location,)))
    for source in places:
        inside, above = source.contains(dest), dest.contains(source)
        if inside or above:
            relation = "is" if inside and above else "lies inside" if inside else "contains"
            raise UsageError(
                f"the destination {dest} {relation} the source {source}, which is never written to. "
                "Choose a folder beside it."
            )


def _source_code(code: Any) -> str:
    """Of its whole module, where its helpers and constants are."""
    try:
        return inspect.getsource(inspect.getmodule(code) or code)
    except (OSError, TypeError):  # Typed at a prompt.
        return ""
