"""One rewrite, checked and ready to run."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Real
from typing import Any

from refold._version import __version__
from refold.data.dataset import Dataset
from refold.data.errors import UsageError, located, suggest, warn
from refold.data.fingerprint import fingerprint
from refold.data.schema import Schema
from refold.data.storage import Location
from refold.data.tasks import Task, plan_tasks
from refold.engines.base import Engine
from refold.formats.base import FORMATS, Format, Output, Writer
from refold.formats.provenance import TRACE_FILE
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.transforms.ops import Move
from refold.transforms.split import Split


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
        cls,
        dataset: Dataset,
        folder: Location,
        recipe: Recipe,
        to: str | None,
        fps: float | None = None,
        engine: str | Engine = "local",
        **rest: Any,
    ) -> Job:
        """`fps` is the source's frame rate, for one that records none. `engine` fits the recipe, if need be."""
        refuse_overlap(dataset, folder)
        source = dataset = _at_rate(dataset, fps)
        for listed in recipe.steps:
            if isinstance(listed.transform, Split):
                with located(step=listed.label):
                    dataset = listed.transform.regroup(dataset)
        recipe, whole = fitted_plan(recipe, dataset, rest.get("skip_bad", False), engine)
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what it has worked out. The plan goes as its steps' data, and the dataset as where it lies."""
        given = (getattr(self, each.name) for each in fields(self))
        return _received, (FORMATS[self.format], *given)

    @property
    def is_remote(self) -> bool:
        return self.folder.is_remote or self.dataset.reader.is_remote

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


def _received(format: type[Format], *given: Any) -> Job:
    job = Job(*given)
    FORMATS.add(job.format, format)
    return job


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


def fitted_plan(
    recipe: Recipe, dataset: Dataset, skip_bad: bool = False, engine: str | Engine = "local"
) -> tuple[Recipe, Plan]:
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
        recipe = recipe.fit(as_it_is, engine=engine, skip_bad=skip_bad)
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
