from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say, say_schema
from refold.errors import counted, require
from refold.utils.progress import show_progress


def link(
    source: shared.Source,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The folder to make the link in.", show_default=False)],
    recipe: shared.RecipeFile = None,
    steps: shared.Steps = None,
    edits: shared.Edits = None,
    split: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Such as 'train[:10%]'. Default: train, or else all.")
    ] = None,
    fps: shared.Fps = None,
    cache: Annotated[bool, typer.Option("--cache", help="Decode each picture once, and keep it on this disk.")] = False,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    plugins: shared.Plugins = None,
) -> None:
    """Make a small folder on which lerobot-train trains, with no copy of the data.

    The frames come from SOURCE through the recipe. It prints the command that trains on them.
    """
    require("pyarrow.parquet", "lerobot")
    from refold.data.schema import Schema
    from refold.linking.making import make_link, training_command
    from refold.linking.record import Record
    from refold.storage import as_location

    flags = {
        "--recipe": [recipe],
        "-t": steps,
        "--edits": [edits],
        "--split": [split],
        "--fps": [fps],
        "--read": read_options,
    }
    arguments = shared.spelt_out({**flags, "--cache": [cache], "--anonymous": [anonymous], "--plugin": plugins})
    options = shared.opening_options(split, read_options, anonymous)
    record, folder = (
        Record(source=source, options=options, fps=fps, cache=cache, arguments=arguments),
        as_location(dest),
    )
    with show_progress() as progress:
        frames = make_link(record, folder, shared.build_recipe(recipe, steps, edits=edits), progress)
    extent = (
        f"{len(frames.episodes[0]):,} of {counted(len(frames.dataset), 'episode')} ({counted(len(frames), 'frame')})"
    )
    say(f"Linked {extent} at {frames.fps:g} fps in {folder}. The trainer gets:")
    say_schema(Schema(field.replace(encoding=None) for field in frames.schema.values() if not field.per_episode))
    modules = [str(Path(name).absolute()) if name.endswith(".py") else name for name in plugins or ()]
    modules += filter(None, [os.environ.get("REFOLD_PLUGINS")])
    variable = f"REFOLD_PLUGINS={shlex.quote(','.join(modules))} " if modules else ""
    say(f"To train on it, run:\n{variable}{shlex.join(training_command(folder, frames))}")
