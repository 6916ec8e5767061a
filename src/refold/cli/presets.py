from __future__ import annotations

from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say, say_table
from refold.errors import UsageError


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The preset or checkpoint to print, or oxe to list those.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model, folder or tokenizer.json in place of the preset's.")
    ] = None,
    action_tokenizer: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="For pi0-fast: a FAST tokenizer, in place of fitting one.")
    ] = None,
    trained_on: shared.TrainedOn = None,
    plugins: shared.Plugins = None,
) -> None:
    """List the presets, or print one, or a lerobot checkpoint, as a recipe file to edit."""
    from refold.recipe.checkpoints import find_checkpoint
    from refold.recipe.presets import OPEN_X, POLICIES, open_x, summary, text

    if name and (trained_on or find_checkpoint(name)):
        from refold.recipe.files import as_yaml
        from refold.recipe.recipe import Recipe

        recipe = Recipe.load(name, tokenizer=tokenizer, action_tokenizer=action_tokenizer, trained_on=trained_on)
        print(as_yaml(recipe.to_dict()), end="")
    elif name not in (None, "oxe", OPEN_X):
        say(text(str(name), tokenizer, action_tokenizer).removesuffix("\n"))
    elif tokenizer is not None or action_tokenizer is not None:
        raise UsageError("a tokenizer goes with a policy's preset, as in: refold presets pi0 --tokenizer NAME")
    elif name:
        say_table((OPEN_X + dataset, repair.summary) for dataset, repair in sorted(open_x.DATASETS.items()))
    else:
        family = ("oxe/DATASET", "Open X-Embodiment as 256x256 JPEG, repaired. `refold presets oxe` lists them.")
        say_table([*((policy, summary(policy)) for policy in POLICIES), family])
        say("\nUse one with --recipe NAME. For a copy to edit, run: refold presets NAME > recipe.yaml")
