"""Find `NAME[/CONFIG]/X.Y.Z` as TFDS does."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from refold.errors import UsageError, listing, suggest
from refold.formats.provenance import WORK_FOLDER
from refold.storage import Location

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
DEFAULT_CONFIG_FILE = ".config/metadata.json"
VERSION = re.compile(r"\d+\.\d+\.\d+")


def _is_version_folder(folder: Location) -> bool:
    # With its features alone it is a damaged dataset, unless a rewrite is still to add the rest.
    lone_features = (folder / FEATURES_FILE).exists() and not (folder / WORK_FOLDER).exists()
    return (folder / INFO_FILE).exists() or lone_features


def _versions(folder: Location) -> list[str]:
    """Lowest first."""
    names = [name for name in folder.folders() if VERSION.fullmatch(name) and _is_version_folder(folder / name)]
    return sorted(names, key=lambda name: [int(part) for part in name.split(".")])


def _configs(folder: Location) -> list[str]:
    return [name for name in folder.folders() if not name.startswith(".") and _versions(folder / name)]


def holds_rlds(location: Location) -> bool:
    return location.is_folder() and bool(_is_version_folder(location) or _versions(location) or _configs(location))


def find_version_folder(location: Location, version: str = "*") -> Location:
    """The highest version that matches, in a version, config or name folder."""
    if _is_version_folder(location):
        return location
    if not _versions(location):
        location = location / _default_config(location)
    versions = _versions(location)
    matching = [name for name in versions if fnmatchcase(name, version)]
    if not matching:
        raise UsageError(f"{location} has no version {version}. It has: {listing(versions) or 'none'}.")
    return location / matching[-1]


def _default_config(folder: Location) -> str:
    configs = _configs(folder)
    if (folder / DEFAULT_CONFIG_FILE).exists():
        metadata = (folder / DEFAULT_CONFIG_FILE).read_json()
        default = metadata.get("default_config_name") if isinstance(metadata, dict) else None
        if default in configs:
            return str(default)
    if len(configs) != 1:
        raise UsageError(f"{folder} holds {listing(configs) or 'no dataset'}, and names no default. Point to one.")
    return configs[0]


def find_by_name(data_dir: Location, dataset: str) -> str:
    """The path below `data_dir` of `NAME[/CONFIG][:VERSION]`, whose version may have wildcards."""
    path, _, version = dataset.partition(":")
    folder = data_dir
    for name in path.split("/"):
        if name not in folder.folders():
            choices = [choice for choice in folder.folders() if not choice.startswith(".")]
            raise UsageError(f"there is no dataset {name!r} in {folder}. {suggest(name, choices)}")
        folder = folder / name
    return str(find_version_folder(folder, version or "*").below(data_dir))
