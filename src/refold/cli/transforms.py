from __future__ import annotations

import textwrap
from typing import Annotated

import typer

from refold.cli import shared
from refold.cli.printing import say, say_table


def transforms(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The transform to explain.")] = None,
    plugins: shared.Plugins = None,
) -> None:
    """List the transforms, or explain one."""
    from refold.transforms.base import TRANSFORMS
    from refold.transforms.reference import describe

    if name is None:
        say_table((each, describe(TRANSFORMS[each]).headline) for each in sorted(TRANSFORMS))
        say("\nFor the options of one, run: refold transforms NAME")
        return
    reference = describe(TRANSFORMS[name])
    say(f"{name}: {reference.text}")
    for option in reference.options:
        say(f"\n  {option.name}: {option.values} ({option.default})")
        say(textwrap.indent(textwrap.fill(option.about, 94), " " * 6))
    if reference.example:
        say(f"\nExample: -t '{reference.example}'")
