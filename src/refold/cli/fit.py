from __future__ import annotations

import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say, say_table
from refold.errors import UsageError, counted, listing, warn
from refold.utils.progress import show_progress

if TYPE_CHECKING:
    from refold.recipe.recipe import Recipe
    from refold.recipe.round_trip import RoundTrip


def fit(
    source: shared.Source,
    out: Annotated[str, typer.Option(metavar="FITTED.json", help="Where to save the fitted recipe.")],
    recipe: shared.RecipeFile = None,
    steps: shared.Steps = None,
    statistics: shared.Statistics = None,
    statistics_key: shared.StatisticsKey = None,
    split: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Such as 'train[:10%]'. Default: train, or else all.")
    ] = None,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Threads that read ahead, or on Ray tasks at once.")
    ] = None,
    engine: shared.EngineChoice = shared.EngineName.local,
    address: shared.Address = None,
    plugins: shared.Plugins = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave damaged episodes out.")] = False,
    exports: Annotated[
        list[str] | None,
        typer.Option("--export", metavar="FORMAT=FILE", help="Also save the statistics: openvla, openpi or lerobot."),
    ] = None,
) -> None:
    """Fit a recipe to a dataset, and save it with its state.

    It prints how far each field moves on its way through the recipe and back.
    """
    from refold.engines import open_engine
    from refold.recipe.round_trip import round_trips
    from refold.recipe.scanning import Scanner
    from refold.transforms.vector.statistics_files import LAYOUTS

    if recipe is None and not steps:
        raise UsageError("there is nothing to fit. Give a recipe with --recipe, or steps with -t.")
    exported = [text.partition("=")[::2] for text in exports or ()]
    for layout, file in exported:
        if layout not in LAYOUTS or not file:
            raise UsageError(f"--export takes FORMAT=FILE, with one of {listing(LAYOUTS)}, but got {layout!r}.")
    built = shared.build_recipe(recipe, steps, statistics, statistics_key)
    dataset = shared.open_source(source, split, read_options, anonymous)
    shared.check_outputs([out, *(file for _, file in exported)], dataset, recipe)
    with open_engine(engine.value, workers, address) as running, show_progress() as progress:
        fitted = built.fit(dataset, engine=running, skip_bad=skip_bad, progress=progress)
        ((_, plan),) = fitted.for_training(dataset)[1].values()
        plan.warn()
        scanner = Scanner(dataset, running, skip_bad, progress)
        trips = round_trips(plan, scanner)
    _save(fitted, out)
    episodes = counted(sum(span.episodes for span in scanner.spans), "episode")
    say(f"Wrote {out}, fitted to {episodes} of {listing(dict.fromkeys(span.split for span in scanner.spans))}.")
    for layout, file in exported:
        fitted.export_statistics(file, layout)
        say(f"Wrote {file}, the statistics for {layout}.")
    if trips:
        say("Worst round-trip error, in the source's units:")
        say_table(row for trip in trips for row in _describe(trip))


def _save(fitted: Recipe, out: str) -> None:
    try:
        fitted.save(out)
    except OSError:  # The fit may have taken hours.
        spare = f"{tempfile.mkdtemp(prefix='refold-')}/fitted.json"
        fitted.save(spare)
        warn(f"the fitted recipe is in {spare}, since it could not be saved where you asked.")
        raise


def _describe(trip: RoundTrip) -> Iterator[tuple[str, str, str]]:
    from refold.data.field import dimension_name

    field, errors = trip
    yield from ((field.key, trip.describe(part), f"in the part {part.name}") for part in trip.poses)
    if others := trip.outside_poses():
        worst = others[int(errors[others].argmax())]
        is_one_of_many = len(errors) > 1 and (errors[worst] or trip.poses)
        where = f"in dimension {dimension_name(field, worst)}" if is_one_of_many else ""
        yield field.key, f"{errors[worst]:.3g} {field.unit or ''}".strip(), where
