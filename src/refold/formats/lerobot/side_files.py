"""The source's files that are neither data nor bookkeeping, and which of them the output gets."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from refold.data.dataset import Reader
from refold.formats.base import Output
from refold.formats.following import copied_unread, is_statistics, may_describe_data
from refold.formats.lerobot import layout
from refold.formats.lerobot.metadata import Json
from refold.formats.lerobot.modality_output import is_made
from refold.formats.lerobot.versions import V21

_REWRITTEN = (
    *("data/*", "videos/*", "images/*", "tmp*/*.mp4", f"{layout.EPISODES_FOLDER}/*", "refold.*json"),
    *(layout.INFO_FILE, layout.STATS_FILE, layout.MODALITY_FILE, layout.TASKS_TABLE, *V21.PATTERNS),
)
_WRITTEN_INFO = re.compile(
    r"codebase_version|robot_type|fps|splits|features|tools|storage_format|chunks_size|(data|video)_path"
    r"|total_(episodes|frames|tasks|videos|chunks)|(data_|video_)?files_size_in_mb"
)


def side_files(reader: Reader) -> list[str]:
    names = reader.files if reader.format == "lerobot" else ()
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in _REWRITTEN)]


def choose_side_files(output: Output, followed: Collection[str]) -> tuple[list[str], list[str]]:
    """Those of the first source that are copied, and what to say. Others' statistics are only if they stay true."""
    others = [name for name in side_files(output.source.reader.sources[0]) if name not in followed]
    stale = [name for name in others if not output.is_copy and is_statistics(name)]
    copied = [name for name in others if name not in stale]
    unread = [*filter(may_describe_data, copied), *(f"{name!r} in info.json" for name in _unknown_info(output))]
    notes = [f"{name} is left out, since it describes the source." for name in stale]
    return copied, [*notes, *copied_unread(output, unread)]


def _unknown_info(output: Output) -> Json:
    first = output.source.reader.sources[0]
    info = (first.folder / layout.INFO_FILE).read_json() if first.format == "lerobot" else {}
    return {name: value for name, value in info.items() if not _WRITTEN_INFO.fullmatch(name)}


def further_info(output: Output) -> Json:
    """The entries of info.json that refold does not work out, with the tools that any source's annotations call."""
    natives = (output.source.native, *(reader.native for reader in output.source.reader.sources))
    listed = [info["tools"] for native in natives if "tools" in (info := native.get("lerobot", {}).get("info", {}))]
    tools = {json.dumps(tool, sort_keys=True): tool for own in listed for tool in own or ()}
    return {**_unknown_info(output), **({"tools": [*tools.values()] or listed[0]} if listed else {})}


def differences_of_sources(output: Output, followed: Collection[str]) -> Iterator[tuple[str, bool]]:
    """What a merge takes from its first source alone, and whether that changes what the others' numbers mean."""
    first, *others = output.source.reader.sources
    for other in (other for other in others if other.format == "lerobot"):
        ours, theirs = first.native.get("lerobot", {}), other.native["lerobot"]
        if theirs["modality"] not in ({}, ours.get("modality")) and not is_made(theirs["modality"], other.schema):
            yield f"modality.json of {other.name}, which differs from that of {first.name}", True
        if theirs["info"].get("robot_type") != ours.get("info", {}).get("robot_type"):
            yield f"the output names the robot of {first.name}, and {other.name} names another.", False
        for name in (name for name in side_files(other) if name not in followed):
            if is_statistics(name):
                yield f"{name} of {other.name} is left out, since it describes the source.", False
            elif not (name in first.files and first.locate(name).read() == other.locate(name).read()):
                yield (
                    f"{name} of {other.name} is left out, since only the first source's is kept.",
                    name.startswith("meta/"),
                )
