"""One rewrite, checked and ready to run, and the body of its tasks. Every engine runs this same body."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from refold._version import __version__
from refold.data.dataset import Dataset
from refold.data.errors import DataError, MetadataError, UsageError, located, suggest, warn
from refold.data.fingerprint import fingerprint
from refold.data.splits import Span
from refold.data.storage import Location
from refold.formats.base import FORMATS, Output, Sink, Task, Writer, Written
from refold.formats.provenance import TRACE_FILE
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.rewriting.tasks import plan_tasks
from refold.rewriting.traces import record_trace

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
    def of(cls, dataset: Dataset, folder: Location, recipe: Recipe, to: str | None, **rest: Any) -> Job:
        refuse_overlap(dataset, folder)
        recipe, whole = fitted_plan(recipe, dataset, rest.get("skip_bad", False))
        plan = whole.storable_prefix()
        for step in plan.steps:
            with located(step=step.label):
                for op in step.ops:
                    op.check(dataset)
        record = {"recipe": recipe.to_dict(as_record=True), "applied": len(plan.steps)}
        left = tuple(step.label for step in whole.steps[len(plan.steps) :])
        code = fingerprint([_source_code(code) for step in recipe.steps for code in step.transform.code()])
        return cls(dataset, folder, plan, to or dataset.reader.format, record, code, left_for_loader=left, **rest)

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
        whole = Dataset(self.dataset.reader).spans == self.dataset.spans
        is_copy = whole and all(step.section == "fields" for step in self.plan.steps)
        return writer_class(Output(self.dataset, self.plan.schema, self.folder, self.tasks, self.options, is_copy))

    @cached_property
    def takes_rows(self) -> bool:
        """Whether a table's rows go through many at a time."""
        return self.writer.TAKES_ROWS and self.plan.takes_rows and not self.plan.stored_trace_keys

    def announce(self, allow_loss: bool, about_storage: bool = True) -> None:
        """Say what the user should know before any work starts, and stop if data would be lost unasked."""
        losses = self.writer.losses
        if losses and not allow_loss:
            items = "".join(f"\n  - {loss}" for loss in losses)
            raise UsageError(
                f"{self.format} cannot hold all of this dataset:{items}\nDrop these, or pass --allow-loss."
            )
        for note in (
            *self.plan.notes(about_storage=about_storage),
            *(f"lost: {loss}" for loss in losses),
            *self.writer.notes,
        ):
            warn(note)
        if not self.skip_bad:
            self.dataset.check_files()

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

    def run(self, task: Task, worker: Alone) -> Outcome:
        outcome = Outcome()
        with self.writer.open(task, worker.spread) as sink:
            for block in self.dataset.blocks(task.span, self.takes_rows):
                worker.check()
                self._rewrite_or_skip(block, sink, outcome)
                worker.count_episodes(block.stop - block.start)
            names, outcome.facts = sink.close()
        outcome.files = {name: info.size for name in names if (info := (self.folder / name).info())}
        return outcome

    def _rewrite_or_skip(self, block: Span, sink: Sink, outcome: Outcome) -> None:
        try:
            self._rewrite(block, sink, outcome)
        except MetadataError:
            raise
        except DataError as error:
            if block.stop - block.start > 1:  # Halving finds the row to name, or to skip.
                middle = (block.start + block.stop) // 2
                self._rewrite_or_skip(block._replace(stop=middle), sink, outcome)
                self._rewrite_or_skip(block._replace(start=middle), sink, outcome)
            elif self.skip_bad:
                # By name alone, so that the record does not depend on where the source lies.
                error.place["file"] = getattr(error.place.get("file"), "name", None)
                outcome.skipped.append(str(error))
            else:
                raise

    def _rewrite(self, block: Span, sink: Sink, outcome: Outcome) -> None:
        source = self.dataset.block(block)
        with located(**source.place):
            episode = self.plan.run(source)
            if episode is not None:
                traces = [record_trace(episode, self.plan)] if self.plan.stored_trace_keys else []
                sink.add(episode)
                outcome.traces += traces
                outcome.kept += len(episode) if source.is_rows else 1
                outcome.frames += len(episode)


def fitted_plan(recipe: Recipe, dataset: Dataset, skip_bad: bool = False) -> tuple[Recipe, Plan]:
    recipe = recipe.fit(dataset, skip_bad=skip_bad) if recipe.needs_fitting else recipe
    return recipe, recipe.plan_quietly(dataset.schema)


def refuse_overlap(dataset: Dataset, dest: Location) -> None:
    reader = dataset.reader
    for source in (reader.location, reader.folder) if reader.location.is_folder() else (reader.location,):
        inside, above = source.contains(dest), dest.contains(source)
        if inside or above:
            relation = "is" if inside and above else "lies inside" if inside else "contains"
            raise UsageError(
                f"the destination {dest} {relation} the source {source}, which is never written to. "
                "Choose a folder beside it."
            )


def _source_code(code: Any) -> str:
    if str(getattr(code, "__module__", "")).startswith("refold."):
        return ""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):  # Typed at a prompt.
        return ""
