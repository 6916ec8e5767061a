from __future__ import annotations

from typing import Annotated

import typer

from refold.cli.printing import say, say_table
from refold.utils.progress import size_text


def cache(
    action: Annotated[str, typer.Argument(metavar="[list|clear]", show_default=False)] = "list",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `refold cache clear`.")] = False,
    folder: Annotated[
        str | None, typer.Option(metavar="PATH", help="One that was given to `Loader(cache=...)`. Default: the usual.")
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="TEXT", help="Only for datasets whose path holds this.")] = None,
) -> None:
    """List or clear what the loader keeps.

    All of it is worked out again when it is needed, so clearing loses nothing.
    """
    from refold.storage.cache import cache_folder, list_kept

    if action not in ("list", "clear"):
        raise typer.BadParameter(f"{action!r} is neither list nor clear.")
    root = folder or cache_folder()
    kept = [each for each in list_kept(root) if (source or "") in each.source]
    say_table((size_text(each.size), each.kind, each.source, each.what) for each in kept)
    is_clearing = clear or action == "clear"
    total = size_text(sum(each.size for each in kept))
    for each in kept if is_clearing else ():
        each.remove()
    say(f"Removed {total} from {root}." if is_clearing else f"{root} holds {total}.")
