from __future__ import annotations

import sys
from enum import Enum
from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say


class Engine(str, Enum):
    local = "local"


def run(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="The dataset, or several to merge.", show_default=False)
    ],
    dest: shared.Dest,
    recipe: shared.RecipeFile = None,
    steps: shared.Steps = None,
    to: shared.To = None,
    fps: Annotated[
        float | None, typer.Option(metavar="RATE", help="The source's frames per second, if it records none.")
    ] = None,
    images: Annotated[bool, typer.Option("--images", help="For LeRobot: embed pictures, and encode no video.")] = False,
    split: shared.Split = None,
    read_options: shared.ReadOptions = None,
    workers: shared.Workers = None,
    engine: Annotated[Engine, typer.Option(help="What runs the tasks.")] = Engine.local,
    plugins: shared.Plugins = None,
    dry_run: shared.DryRun = False,
    overwrite: shared.Overwrite = False,
    skip_bad: shared.SkipBad = False,
    allow_loss: shared.AllowLoss = False,
) -> None:
    """Rewrite a dataset with a recipe.

    With no recipe it copies. If it is interrupted, the same command resumes.
    """
    from refold.data.combining import merge
    from refold.data.storage import Location
    from refold.rewriting.job import Job
    from refold.rewriting.rewrite import refuse_at_once

    shared.load_plugins(plugins)
    built = shared.build_recipe(recipe, steps)
    dataset = merge([shared.open_source(source, split, read_options) for source in sources])
    options = {"images": True} if images else {}
    refuse_at_once(dataset, Location.of(dest))
    if built.needs_fitting:
        say("Fitting the recipe first. To do that only once, use `refold fit`.", sys.stderr)
    job = Job.of(dataset, Location.of(dest), built, to, fps, options=options, skip_bad=skip_bad)
    job.announce(allow_loss)
    shared.run_and_report(job, workers, overwrite, dry_run, allow_loss=allow_loss)
