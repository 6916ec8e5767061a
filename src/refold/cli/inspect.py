from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from refold.cli import shared
from refold.cli.printing import say, say_schema, say_table
from refold.data.history import Rewrite
from refold.errors import ChoiceNeeded, counted, listing
from refold.utils.progress import size_text

if TYPE_CHECKING:
    from refold.check.contents import Contents
    from refold.data.dataset import Dataset

_MOST_TASKS = 10
_MOST_NAMES = 64


def inspect(
    source: shared.Source,
    as_json: shared.Json = False,
    fps: shared.Fps = None,
    read_options: shared.ReadOptions = None,
    anonymous: shared.Anonymous = False,
    plugins: shared.Plugins = None,
) -> None:
    """Show a dataset's splits, fields and tasks.

    Where the format does not record its frames and tasks, those of a large dataset are estimated from a sample.
    """
    from refold.check.contents import count_contents
    from refold.transforms.vector.poses import how_to_declare, suggested_parts

    try:
        dataset = shared.open_source(source, None, read_options, anonymous, fps)
    except ChoiceNeeded as choice:
        if read_options:
            raise
        say(json.dumps(choice.facts, indent=2) if as_json else choice.message)
        return
    contents = count_contents(dataset)
    facts = {**_facts(dataset), **contents._asdict()}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        rate = f" at {facts['fps']:g} fps" if facts["fps"] else ""
        size = size_text(facts["bytes"])
        say(f"{facts['name']} ({facts['format']}), {counted(len(dataset), 'episode')}{rate}, {size}")
        say(f"in {facts['path']}\nSplits:")
        _say_frames(dataset, contents)
        say("Fields:")
        say_schema(dataset.schema)
        if named := [(key, field.dimension_names) for key, field in dataset.schema.items() if field.dimension_names]:
            say("Dimensions:")
            say_table((key, listing(names, _MOST_NAMES)) for key, names in named)
        if parts := [(key, part.describe()) for key, field in dataset.schema.items() for part in field.parts]:
            say("Parts:")
            say_table(parts)
        for field in dataset.schema.values():
            if any(suggested_parts(field)):
                say(f"{field.key} may hold a rotation. {how_to_declare(field)}")
        for heading, rows in dataset.reader.details.items():
            say(f"{heading}:")
            say_table(rows)
        if contents.tasks:
            _say_tasks(contents)
        for steps in filter(None, facts["rewritten_by"]):
            say(f"Rewritten by: {', '.join(steps)}")
    dataset.check_files()


def _say_frames(dataset: Dataset, contents: Contents) -> None:
    def frames(count: int | None) -> str:
        about = "about " if contents.estimated_from and not dataset.reader.has_rows else ""
        return "" if count is None else about + counted(count, "frame")

    say_table(
        (name, counted(n, "episode"), frames(contents.frames_by_split[name])) for name, n in dataset.splits.items()
    )
    if contents.frames is None:
        say("Length: not counted, since episodes are unreadable or very large. `refold check` reads them all.")
    elif contents.frames and not dataset.reader.has_rows:
        lengths = " to ".join(f"{n:,}" for n in dict.fromkeys((contents.shortest_episode, contents.longest_episode)))
        sample = f", estimated from {counted(contents.estimated_from, 'episode')}" if contents.estimated_from else ""
        say(f"Length: {frames(contents.frames)}, {lengths} per episode{sample}")


def _say_tasks(contents: Contents) -> None:
    sample = f" in a sample of {counted(contents.estimated_from, 'episode')}" if contents.estimated_from else ""
    say(f"Tasks{sample}:")
    shown = list(contents.tasks.items())[:_MOST_TASKS]
    say_table((counted(n, "episode"), f"{task[:200]}..." if task[200:] else task or "(empty)") for task, n in shown)
    if len(contents.tasks) > len(shown):
        say(f"  and {len(contents.tasks) - len(shown):,} more, which --json lists")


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
        "rewritten_by": [Rewrite.from_dict(entry).step_names for entry in dataset.history],
    }
