"""Arguments and output that several commands have in common."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refold.cli.printing import counted, duration_text, say, say_schema, say_table, size_text
from refold.cli.progress import show_progress
from refold.data.errors import UsageError, located

if TYPE_CHECKING:
    from refold.data.dataset import Dataset
    from refold.engines.base import Engine
    from refold.recipe.recipe import Recipe
    from refold.rewriting.job import Job


class EngineName(str, Enum):
    local = "local"
    ray = "ray"


Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE", help="The dataset: a path, or a URL such as s3://BUCKET/FOLDER.", show_default=False
    ),
]
Dest = Annotated[
    str, typer.Argument(metavar="DEST", help="The folder or URL to write the dataset into.", show_default=False)
]
RecipeFile = Annotated[
    str | None,
    typer.Option("--recipe", metavar="FILE|PRESET", help="A recipe in YAML or JSON, or a name from `refold presets`."),
]
Steps = Annotated[
    list[str] | None,
    typer.Option("-t", "--transform", metavar="STEP", help="A step to add, like 'resize: {size: [256, 256]}'."),
]
Split = Annotated[str | None, typer.Option(metavar="SPEC", help="Such as train, or 'train[:10%]+val'. Default: all.")]
Workers = Annotated[int | None, typer.Option(metavar="N", min=1, help="Threads. Default: one for each core.")]
Anonymous = Annotated[bool, typer.Option("--anonymous", help="Read a public bucket without credentials.")]
EngineChoice = Annotated[EngineName, typer.Option("--engine", help="What runs the tasks.")]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The Ray cluster. Default: RAY_ADDRESS, or else a local Ray.")
]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="MODULE", help="A module or .py file with your own transforms."),
]
ReadOptions = Annotated[
    list[str] | None, typer.Option("--read", metavar="NAME=VALUE", help="An option of the source's format.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the schemas and an estimate. Write nothing.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier refold output.")]
To = Annotated[str | None, typer.Option(metavar="FORMAT", help="The output's format. Default: the source's.")]
AllowLoss = Annotated[bool, typer.Option("--allow-loss", help="Go on if the format cannot hold everything.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave damaged episodes out, and list them.")]


def load_plugins(names: Sequence[str] | None) -> None:
    for name in names or ():
        from refold.plugins import load_plugin

        load_plugin(name)


def open_source(source: str, split: str | None, read_options: Sequence[str] | None, anonymous: bool) -> Dataset:
    from refold.formats import opening

    for text in read_options or ():
        if "=" not in text:
            raise UsageError(f"--read takes NAME=VALUE, but got {text!r}.")
    pairs = (text.partition("=") for text in read_options or ())
    options: dict[str, Any] = {"split": split, "anonymous": anonymous, **{name: value for name, _, value in pairs}}
    return opening.open(source, **options)


def build_recipe(file: str | None, steps: Sequence[str] | None) -> Recipe:
    from refold.recipe.files import parse_yaml
    from refold.recipe.recipe import Recipe
    from refold.recipe.steps import parse_steps

    recipe = Recipe.load(file) if file is not None else Recipe()
    added = []
    for text in steps or ():
        with located(file=f"-t {text!r}"):
            try:
                added.append(parse_yaml(text))
            except UsageError as error:
                raise UsageError(error.message) from None
    return dataclasses.replace(recipe, transforms=parse_steps("transforms", [*recipe.transforms, *added]))


def run_and_report(job: Job, engine: Engine, overwrite: bool, dry_run: bool = False, allow_loss: bool = False) -> None:
    from refold.rewriting.rewrite import run_job

    if dry_run:
        _report_dry_run(job, None if engine.is_distributed else engine.workers)
        return
    began = time.monotonic()
    with show_progress() as progress:
        summary = run_job(job, engine, overwrite, progress, allow_loss)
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
