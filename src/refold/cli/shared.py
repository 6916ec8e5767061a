"""Arguments that several commands have in common, and what they are turned into."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refold.errors import UsageError, located

if TYPE_CHECKING:
    from refold.data.dataset import Dataset
    from refold.recipe.recipe import Recipe


class EngineName(str, Enum):
    local = "local"
    ray = "ray"


def _load_plugins(names: list[str] | None) -> list[str]:
    for name in names or ():
        from refold.utils.registry import load_plugin

        load_plugin(name)
    return names or []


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
    typer.Option(
        "--recipe",
        metavar="FILE|PRESET",
        help="A recipe in YAML or JSON, a name from `refold presets`, or a lerobot checkpoint's folder.",
    ),
]
Edits = Annotated[
    str | None, typer.Option("--edits", metavar="FILE", help="Edits from `refold view`, to apply along with --recipe.")
]
TrainedOn = Annotated[
    str | None,
    typer.Option(
        "--trained-on", metavar="FOLDER", help="For a checkpoint: the dataset or link that it was trained on."
    ),
]
Fps = Annotated[float | None, typer.Option(metavar="RATE", help="The source's frames per second, if it records none.")]
Statistics = Annotated[
    str | None,
    typer.Option("--statistics", metavar="FILE", help="A checkpoint's statistics, for --recipe to use unfitted."),
]
StatisticsKey = Annotated[
    str | None,
    typer.Option("--statistics-key", metavar="NAME", help="The dataset or embodiment, if that file has several."),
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
    typer.Option(
        "--plugin",
        metavar="MODULE",
        help="A module or .py file with your own steps or formats.",
        callback=_load_plugins,
    ),
]
ReadOptions = Annotated[
    list[str] | None, typer.Option("--read", metavar="NAME=VALUE", help="An option of the source's format.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the schemas and an estimate. Write nothing.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier refold output.")]
To = Annotated[str | None, typer.Option(metavar="FORMAT", help="The output's format. Default: the source's.")]
AllowLoss = Annotated[bool, typer.Option("--allow-loss", help="Go on if the format cannot hold everything.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave damaged episodes out, and list them.")]


def opening_options(split: str | None, read_options: Sequence[str] | None, anonymous: bool) -> dict[str, Any]:
    """The arguments of `refold.open`."""
    for text in read_options or ():
        if "=" not in text:
            raise UsageError(f"--read takes NAME=VALUE, but got {text!r}.")
    pairs = (text.partition("=") for text in read_options or ())
    return {"split": split, "anonymous": anonymous, **{name: value for name, _, value in pairs}}


def open_source(
    source: str, split: str | None, read_options: Sequence[str] | None, anonymous: bool, fps: float | None = None
) -> Dataset:
    from refold.formats import opening

    return opening.open_at_rate(fps, source, **opening_options(split, read_options, anonymous))


def spelt_out(flags: Mapping[str, Iterable[object] | None]) -> list[str]:
    """The arguments that give each flag its values, for a command that the user may want to run."""
    given = ((flag, value) for flag, values in flags.items() for value in values or () if value)
    return [word for flag, value in given for word in ([flag] if value is True else [flag, str(value)])]


def build_recipe(
    file: str | None,
    steps: Sequence[str] | None,
    statistics: str | None = None,
    statistics_key: str | None = None,
    trained_on: str | None = None,
    edits: str | None = None,
) -> Recipe:
    from refold.recipe.files import parse_yaml
    from refold.recipe.recipe import Recipe
    from refold.recipe.steps import parse_steps

    if file is None and (statistics or statistics_key):
        raise UsageError("--statistics goes with --recipe. A step of -t takes them as its option `statistics`.")
    if file is None and trained_on:
        raise UsageError("--trained-on goes with a checkpoint. Name its folder with --recipe.")
    options = {"statistics": statistics, "statistics_key": statistics_key, "trained_on": trained_on}
    recipe = Recipe() if file is None else Recipe.load(file, **options)
    if edits is not None:
        # The edits count the source's frames, so they come first. A fix was found on the data as `prepare` left it.
        refuse_more_edits(recipe)
        own = Recipe.load(edits)
        prepare, transforms = (
            (*own.prepare[:1], *recipe.prepare, *own.prepare[1:]),
            (*recipe.transforms, *own.transforms),
        )
        recipe = dataclasses.replace(
            recipe, fields={**recipe.fields, **own.fields}, prepare=prepare, transforms=transforms
        )
    added = []
    for text in steps or ():
        with located(file=f"-t {text!r}"):
            try:
                added.append(parse_yaml(text))
            except UsageError as error:
                raise UsageError(error.message) from None
    return dataclasses.replace(recipe, transforms=parse_steps("transforms", [*recipe.transforms, *added]))


def check_outputs(files: Sequence[str], dataset: Dataset, recipe: str | None) -> None:
    """Before the work, which may be long."""
    from refold.storage import Location, as_location

    taken: dict[Location, str] = {}
    if recipe and not recipe.lower().endswith(".json"):
        taken[as_location(recipe).resolve()] = "the recipe as you wrote it"
    folder = dataset.reader.folder.resolve()
    for file in map(as_location, files):
        file.require_writable()
        # The source's own file may be a link, as in the Hub's cache.
        for spelling in (file.resolve(), file.parent.resolve() / file.name):
            if (name := spelling.below(folder)) in dataset.reader.files or name == "refold.json":
                taken[file.resolve()] = "a file of the source"
        if what := "a folder" if file.is_folder() else taken.get(file.resolve()):
            raise UsageError(f"{file} is {what}. Choose another name for the output.")
        taken[file.resolve()] = "another output already"


def refuse_more_edits(recipe: Recipe) -> None:
    if any(step.transform.step_name == "edit_episodes" for step in recipe.steps):
        raise UsageError("the recipe has edits already, and a second set would count other frames. Pass it as --edits.")
