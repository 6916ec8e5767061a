"""Find the files of a recording, and put them in the order in which a person would count them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from refold.data.dataset import Shard
from refold.engines.tasks import TASK_BYTES
from refold.media.photographs import SUFFIXES
from refold.storage import FileInfo, Location

FILE_KEY = "episode/file"
"""The episode's file or folder, relative to the dataset's."""
GROUP_KEY = "episode/group"
"""Its path within a file that holds several."""
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf", ".he5")

_MOST_FOLDERS = 200
_PICTURES_FOR_EACH = 20


def counting_order(name: str) -> list[Any]:
    """`demo_2` comes before `demo_10`."""
    return [int(run) if number % 2 else run for number, run in enumerate(re.split(r"([0-9]{1,100})", name))]


def holds(location: Location, is_recording: Callable[[str], bool]) -> bool:
    """Whether it is such a file, or a folder with some not far down. A folder of pictures may have a stray one."""
    if not location.is_folder():
        return is_recording(location.name)
    waiting, pictures = [location], 0
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            break
        folder = waiting.pop()
        names, inner = folder.files(hidden=False), [name for name in folder.folders() if not name.startswith(".")]
        pictures += sum(name.lower().endswith(SUFFIXES) for name in names)
        if found := sum(map(is_recording, names)):
            return pictures <= _PICTURES_FOR_EACH * found
        waiting += [folder / name for name in reversed(inner)]
    return False


def files_at(location: Location) -> tuple[Location, dict[str, FileInfo]]:
    """The folder, and the one file or else all below it."""
    if not location.is_folder() and (info := location.info()):
        return location.parent, {location.name: info}
    files = location.files(deep=True, hidden=False, links=True)
    return location, {name: files[name] for name in sorted(files, key=counting_order)}


def name_of(location: Location) -> str:
    name = location.resolve().name
    return name.removesuffix(".zarr") if location.is_folder() else name.partition(".")[0] or name


def as_shards(episodes: Iterable[Sequence[str]], files: Mapping[str, FileInfo]) -> list[Shard]:
    """Takes each episode's files. Small ones share a shard, so that an output does not get a file for each."""
    shards: list[tuple[int, dict[str, None]]] = []
    size = 0
    for own in episodes:
        new = [name for name in own if not shards or name not in shards[-1][1]]
        added = sum(files[name].size for name in new if name in files)
        if not shards or (new and size + added > TASK_BYTES):
            shards.append((0, {}))
            size = 0
        shards[-1][1].update(dict.fromkeys(own))
        shards[-1], size = (shards[-1][0] + 1, shards[-1][1]), size + added
    return [Shard(count, tuple(names)) for count, names in shards]
