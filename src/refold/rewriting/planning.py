"""From what the user asks for to a job, with every check that needs no data to be written."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from refold.data.dataset import Dataset
from refold.data.history import Rewrite
from refold.engines.base import Engine
from refold.errors import UsageError, listing, located
from refold.formats.base import FORMATS
from refold.formats.combining import move_episodes
from refold.recipe.history import History
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.rewriting.destination import claim_and_record
from refold.rewriting.job import Job
from refold.storage import Location
from refold.transforms.base import DatasetStep
from refold.utils.fingerprint import fingerprint, own_source_code


def plan_job(
    dataset: Dataset,
    folder: Location,
    recipe: Recipe,
    *,
    to: str | None = None,
    fps: float | None = None,
    options: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    engine: str | Engine = "local",
) -> Job:
    """`fps` is the source's frame rate, for one that records none. `engine` fits the recipe, if need be."""
    if chunked := [key for key, field in dataset.schema.items() if field.window]:
        raise UsageError(f"no format stores the chunks of {listing(chunked)}. Rewrite the source of this link.")
    # Before fitting, which may take long.
    folder.require_writable()
    refuse_overlap(dataset, folder)
    claim_and_record(folder)
    source = dataset = at_rate(dataset, fps)
    for listed in recipe.steps:
        if isinstance(listed.transform, DatasetStep):
            with located(step=listed.label):
                dataset = move_episodes(dataset, *listed.transform.assign(dataset))
    recipe, whole = fitted_plan(recipe, dataset, skip_bad, engine)
    plan = whole.storable_prefix()
    require_rate(plan, fps)
    plan.check(source)
    if plan.steps:
        History.of(source).warn_of_repeats(plan)
    return Job(
        dataset,
        folder,
        plan,
        format=to or dataset.reader.written_as,
        record=Rewrite(recipe.to_dict(as_record=True), applied=len(plan.steps)),
        own_code=fingerprint_own_code(recipe, [to, *(reader.format for reader in source.reader.sources)]),
        options=options or {},
        skip_bad=skip_bad,
        left_for_loader=tuple(
            step.label for step in whole.listed[len(plan.steps) :] if not isinstance(step.transform, DatasetStep)
        ),
    )


def at_rate(dataset: Dataset, fps: float | None) -> Dataset:
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise UsageError(f"--fps is {fps!r}. Give the number of frames per second, such as 10.")
    return dataset.at_rate(float(fps)) if fps and dataset.schema.fps is None else dataset


def require_rate(plan: Plan, fps: float | None) -> None:
    if fps is not None and not any(math.isclose(fps, s.fps or 0, rel_tol=1e-4) for s in (plan.input, plan.schema)):
        raise UsageError(
            f"--fps is {fps:g}, but the source is recorded at {plan.input.fps:g} fps. "
            f"Leave it out, or lower the rate with -t 'subsample: {{fps: {fps:g}}}'."
        )


def fitted_plan(
    recipe: Recipe, dataset: Dataset, skip_bad: bool = False, engine: str | Engine = "local"
) -> tuple[Recipe, Plan]:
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


def fingerprint_own_code(recipe: Recipe, formats: Sequence[str | None]) -> str:
    used = [code for step in recipe.steps for code in step.transform.code()]
    used += [FORMATS[name] for name in formats if name and name in FORMATS]
    own = own_source_code(used)
    return fingerprint(own) if own else ""
