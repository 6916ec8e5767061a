"""Which files make one recording."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from refold.errors import warn
from refold.formats.recorded.files import counting_order
from refold.storage import FileInfo, Location
from refold.utils import limits

METADATA_FILE = "metadata.yaml"
_PART = re.compile(r"(.*?)(_\d+)?\.(mcap|db3|bag)(\.zstd|\.active)?", re.IGNORECASE)


class Bag(NamedTuple):
    name: str
    """Of its file or its folder."""
    parts: Sequence[str]
    others: Sequence[str] = ()
    """The further files that it is read from."""
    about: Mapping[str, Any] = {}
    """What metadata.yaml says."""


def is_part(name: str) -> bool:
    return bool(_PART.fullmatch(name))


def bags_among(folder: Location, files: Mapping[str, FileInfo]) -> list[Bag]:
    by_folder: dict[str, list[str]] = {}
    for name in filter(is_part, files):
        if name.endswith(".orig.bag") and name.replace(".orig.bag", ".bag") in files:
            warn(f"{folder / name} is rosbag's backup of the bag beside it, and is left out.")
            continue
        by_folder.setdefault(posixpath.dirname(name), []).append(name)
    bags = []
    for inner, names in by_folder.items():
        own, metadata = posixpath.basename(inner) or folder.resolve().name, posixpath.join(inner, METADATA_FILE)
        about = _read_metadata(folder / metadata, files[metadata]) if metadata in files else {}
        if listed := about.get("relative_file_paths"):
            parts = [_part(inner, str(name), names) for name in listed]
        else:  # ROS 2 names the parts after their folder, and writes metadata.yaml only when it stops.
            parts = [
                name for name in names if re.fullmatch(rf"{re.escape(own)}_\d+\.(mcap|db3).*", posixpath.basename(name))
            ]
            if len(parts) > 1:
                warn(
                    f"{folder / inner} has no sound {METADATA_FILE}. Its {len(parts)} files are read as one recording."
                )
        bags += [Bag(inner or own, parts, [metadata] * (metadata in files), about)] if parts else []
        bags += [Bag(name, [name]) for name in names if name not in parts]
    logged = (bag._replace(others=[*bag.others, *(f"{part}-wal" for part in bag.parts)]) for bag in bags)
    return sorted(logged, key=lambda bag: counting_order(bag.name))


def _part(folder: str, listed: str, names: Collection[str]) -> str:
    """Old bags list each part with its folder's name, which may have changed since."""
    name = posixpath.join(folder, posixpath.basename(listed.replace("\\", "/")))
    return next((own for own in (name, f"{name}.zstd", name.removesuffix(".zstd")) if own in names), name)


def _read_metadata(file: Location, info: FileInfo) -> Mapping[str, Any]:
    with suppress(yaml.YAMLError, RecursionError, KeyError, TypeError, ValueError):
        if info.size <= limits.RECIPE_BYTES * 8:
            about = yaml.load(file.read(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["rosbag2_bagfile_information"]
            if all(isinstance(name, str) for name in about["relative_file_paths"]):
                return dict(about)
    return {}
