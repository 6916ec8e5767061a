from __future__ import annotations

import shlex
import sys
import threading
import webbrowser
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say
from refold.errors import RefoldWarning, overhear_warnings


def view(
    source: shared.Source,
    recipe: shared.RecipeFile = None,
    steps: shared.Steps = None,
    trained_on: shared.TrainedOn = None,
    edits: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where your edits are saved. Default: NAME.edits.yaml.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Default: 8765, or any that is free.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    split: shared.Split = None,
    fps: shared.Fps = None,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    plugins: shared.Plugins = None,
) -> None:
    """Watch a dataset's episodes in the browser, and curate them.

    What you decide is saved at once as a recipe, which `refold run` and `refold link` apply. The source stays as it is.
    """
    from refold.rewriting.planning import at_rate
    from refold.storage import as_location
    from refold.viewer.edits import EditsFile, edits_location
    from refold.viewer.server import Viewer
    from refold.viewer.session import Session

    built, heard = shared.build_recipe(recipe, steps, trained_on=trained_on), list[Warning]()
    with overhear_warnings(heard.append):
        dataset = at_rate(shared.open_source(source, split, read_options, anonymous, fps), fps)
    file = EditsFile(edits_location(edits, dataset), dataset)
    session = Session(dataset, built, [warning for warning in heard if isinstance(warning, RefoldWarning)])
    recipes: dict[str, Iterable[object] | None] = {"--recipe": [file.file]}
    if recipe and as_location(recipe).resolve() == file.file.resolve():
        recipes["-t"] = steps
    elif (recipe or steps) and not session.has_checkpoint:
        shared.refuse_more_edits(built)
        recipes = {"--recipe": [recipe], "-t": steps, "--edits": [file.file]}
    reading: dict[str, Iterable[object] | None] = {
        "--split": [split],
        "--fps": [fps],
        "--read": read_options,
        "--anonymous": [anonymous],
        "--plugin": plugins,
    }
    arguments, name = shared.spelt_out({**recipes, **reading}), file.file.name.partition(".")[0]
    rate = [] if dataset.schema.fps else ["--fps", "RATE"]
    to = [] if session.can_be_written else ["--to", "lerobot", *rate]
    linking = arguments if session.suits_a_link else shared.spelt_out({"--recipe": [file.file], **reading})
    commands = {
        "run": shlex.join(["refold", "run", source, f"{name}-edited", *arguments, *to]),
        "link": shlex.join(["refold", "link", source, f"{name}-link", *linking, *rate]),
    }
    if dataset.reader.format in ("link", "coco", "images") or dataset.reader.has_rows:
        del commands["link"]
    with Viewer(session, file, commands, port) as viewer, suppress(KeyboardInterrupt):
        say(viewer.address)
        say(f"Edits are saved in {file.file}. Press Ctrl-C to stop.", sys.stderr)
        if not no_browser:  # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=[viewer.address], daemon=True).start()
        session.start()
        try:
            viewer.serve_forever()
        finally:
            session.stop()
