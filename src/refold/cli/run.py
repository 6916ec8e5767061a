from __future__ import annotations

import sys
from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say
from refold.cli.running import run_and_report


def run(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="A path or URL, or several to merge.", show_default=False)
    ],
    dest: shared.Dest,
    recipe: shared.RecipeFile = None,
    steps: shared.Steps = None,
    edits: shared.Edits = None,
    statistics: shared.Statistics = None,
    statistics_key: shared.StatisticsKey = None,
    to: shared.To = None,
    fps: shared.Fps = None,
    images: Annotated[bool, typer.Option("--images", help="For LeRobot: embed pictures, and encode no video.")] = False,
    split: shared.Split = None,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Threads, or on Ray tasks at once. Default: all cores.")
    ] = None,
    engine: shared.EngineChoice = shared.EngineName.local,
    address: shared.Address = None,
    plugins: shared.Plugins = None,
    dry_run: shared.DryRun = False,
    overwrite: shared.Overwrite = False,
    skip_bad: shared.SkipBad = False,
    allow_loss: shared.AllowLoss = False,
) -> None:
    """Rewrite a dataset with a recipe.

    With no recipe it copies. If it is interrupted, the same command resumes.
    """
    from refold.engines import open_engine
    from refold.rewriting.merging import merge
    from refold.rewriting.planning import plan_job
    from refold.storage import as_location

    built = shared.build_recipe(recipe, steps, statistics, statistics_key, edits=edits)
    dataset = merge([shared.open_source(source, split, read_options, anonymous, fps) for source in sources])
    options = {"images": True} if images else {}
    folder = as_location(dest)
    with open_engine(engine.value, workers, address) as running:
        if built.needs_fitting:
            say("Fitting the recipe first. To do that only once, use `refold fit`.", sys.stderr)
        job = plan_job(dataset, folder, built, to=to, fps=fps, options=options, skip_bad=skip_bad, engine=running)
        job.announce(allow_loss)
        run_and_report(job, running, overwrite, dry_run, allow_loss)
