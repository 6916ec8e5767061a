"""The source's files that are neither data nor bookkeeping, and which of them the output gets."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from refold.formats.base import Output
from refold.formats.lerobot import layout
from refold.formats.lerobot.versions import V21

_REWRITTEN = (
    *("data/*", "videos/*", "images/*", "tmp*/*.mp4", f"{layout.EPISODES_FOLDER}/*", "refold.*json"),
    *(layout.INFO_FILE, layout.STATS_FILE, layout.MODALITY_FILE, layout.TASKS_TABLE, *V21.PATTERNS),
)
_STALE = ("*stats*.json*", "*statistics*.json*")


def choose_side_files(output: Output) -> tuple[list[str], list[str]]:
    """Files such as a licence come along. Others' statistics do only if they stay true."""
    reader = output.source.reader.sources[0]
    names = reader.files if reader.format == "lerobot" else ()
    others = [name for name in names if not any(fnmatchcase(name, pattern) for pattern in _REWRITTEN)]
    stale = [name for name in others if not output.is_copy and any(fnmatchcase(name, p) for p in _STALE)]
    return [name for name in others if name not in stale], stale


def differences_of_sources(output: Output) -> Iterator[tuple[str, bool]]:
    """What a merge takes from its first source alone, and whether that changes what the others' numbers mean."""
    first, *others = output.source.reader.sources
    for other in (other for other in others if other.format == "lerobot"):
        ours, theirs = first.native.get("lerobot", {}), other.native["lerobot"]
        if theirs["modality"] not in ({}, ours.get("modality")):
            yield f"modality.json of {other.name}, which differs from that of {first.name}", True
        if theirs["info"].get("robot_type") != ours.get("info", {}).get("robot_type"):
            yield f"the output names the robot of {first.name}, and {other.name} names another.", False
        for name in other.files:
            is_side_file = not any(fnmatchcase(name, pattern) for pattern in (*_REWRITTEN, *_STALE))
            if is_side_file and not (name in first.files and first.locate(name).read() == other.locate(name).read()):
                yield (
                    f"{name} of {other.name} is left out, since only the first source's is kept.",
                    name.startswith("meta/"),
                )
