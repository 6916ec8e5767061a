from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refold.cli import shared
from refold.cli.printing import counted, say, say_schema, say_table, size_text

if TYPE_CHECKING:
    from refold.data.dataset import Dataset


def inspect(
    source: shared.Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    plugins: shared.Plugins = None,
) -> None:
    """Show a dataset's splits and fields."""
    shared.load_plugins(plugins)
    dataset = shared.open_source(source, None, read_options, anonymous)
    facts = _facts(dataset)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        rate = f" at {facts['fps']:g} fps" if facts["fps"] else ""
        size = size_text(facts["bytes"])
        say(f"{facts['name']} ({facts['format']}), {counted(len(dataset), 'episode')}{rate}, {size}")
        say(f"in {facts['path']}\nSplits:")
        say_table((name, counted(count, "episode")) for name, count in dataset.splits.items())
        say("Fields:")
        say_schema(dataset.schema)
        for steps in filter(None, facts["rewritten_by"]):
            say(f"Rewritten by: {', '.join(steps)}")
    dataset.check_files()


def _facts(dataset: Dataset) -> dict[str, Any]:
    reader = dataset.reader
    return {
        "name": reader.name,
        "format": reader.format,
        "path": str(reader.folder),
        "episodes": len(dataset),
        "bytes": sum(info.size for info in reader.files.values()),
        "splits": dataset.splits,
        **dataset.schema.portable().to_dict(),
        "rewritten_by": [_applied_steps(entry) for entry in dataset.history],
    }


def _applied_steps(entry: Any) -> list[str]:
    recipe = entry.get("recipe", {})
    steps = [name for section in ("prepare", "transforms") for step in recipe.get(section, []) for name in step]
    return (["fields"] * ("fields" in recipe) + steps)[: entry.get("applied")]
