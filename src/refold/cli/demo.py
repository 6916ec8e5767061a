from __future__ import annotations

import shlex
from typing import Annotated

import typer

from refold.cli.check import describe_tally
from refold.cli.printing import say
from refold.cli.running import run_and_report
from refold.errors import counted


def demo(
    folder: Annotated[str, typer.Argument(metavar="[FOLDER]", help="Where to put it.")] = "refold-demo",
) -> None:
    """Try refold on a small dataset that it makes.

    It rewrites the dataset, writes a report on it, and says what to try next."""
    from refold.check.check import Check
    from refold.demo import flawed_dataset, write_demo
    from refold.engines.threads import Threads
    from refold.formats import opening
    from refold.recipe.recipe import Recipe
    from refold.rewriting.planning import plan_job
    from refold.rewriting.rewrite import rewrite
    from refold.storage import as_location
    from refold.viewer.report import Report

    root = as_location(folder)
    source, recipe_file, dest = root / "reach", root / "recipe.yaml", root / "reach_small"
    write_demo(source, recipe_file)
    dataset = opening.open(source)
    say(f"Made {source}: {counted(len(dataset), 'episode')} of a simulated arm, as RLDS.")
    rewrite(flawed_dataset(), str(root / "recording"), to="rlds", overwrite=True)
    say(f"Made {root / 'recording'}: the same arm with two faults, for the tutorial.\n")
    say(f"The recipe for {source} is {recipe_file}:\n\n{recipe_file.read().decode(errors='replace')}")
    recipe, report = Recipe.load(str(recipe_file)), root / "report.html"
    job = plan_job(dataset, dest, recipe)
    job.announce(allow_loss=False)
    run_and_report(job, Threads(None), overwrite=True)
    checked = Check(dataset, recipe).run(watcher=(snapshot := Report()))
    snapshot.write(checked, str(source), report)
    say(f"\nChecked it: {describe_tally(checked.findings)}. Open {report} in a browser to see the data.")
    here, small, other = (shlex.quote(str(place)) for place in (source, dest, root / "reach_png"))
    say(f"To play and curate its episodes, run `refold view {here}`.")
    say(
        "\nTry next:\n"
        f"  refold inspect {small}\n"
        f"  refold check {here} -t 'discretize: {{keys: [action]}}'\n"
        f"  refold run {here} {other} -t 'encode: {{format: png}}' --dry-run\n"
        "  refold transforms resize"
    )
