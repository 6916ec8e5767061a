"""LeRobot: rows in Parquet and cameras in MP4. Neither lerobot nor PyTorch is used."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.data.history import LINK_FILE
from refold.errors import UsageError, require, suggest
from refold.formats.base import FORMATS, Format, Writer
from refold.formats.lerobot.layout import INFO_FILE, V21, split_folders
from refold.formats.provenance import WORK_FOLDER
from refold.storage import Location

_OPTIONS = {"missing_frames": ("drop", "hold"), "unlisted": ("read", "skip")}


def _require_extra() -> None:
    for module in ("pyarrow.parquet", "av"):
        require(module, "lerobot")


class LeRobot(Format):
    """Reads v2.0, v2.1 and v3.0, and writes v3.0."""

    def recognises(self, location: Location) -> bool:
        if not location.is_folder() or (location / LINK_FILE).exists():
            return False
        if (location / INFO_FILE).exists() or split_folders(location):
            return True
        # So that the reader can say which file is missing. An unfinished rewrite lacks it too.
        return (
            all((location / n).is_folder() for n in ("meta", "data/chunk-000"))
            and not (location / WORK_FOLDER).exists()
        )

    def reader(self, location: Location, **options: Any) -> Reader:
        _require_extra()
        from refold.formats.lerobot.reader import LeRobotReader, read_splits

        for name, value in options.items():
            if name not in _OPTIONS:
                raise UsageError(f"LeRobot has no option {name!r}. {suggest(name, _OPTIONS)}")
            if value not in _OPTIONS[name]:
                raise UsageError(f"{name} is {' or '.join(_OPTIONS[name])}, but got {value!r}.")
        has_splits = not (location / INFO_FILE).exists() and split_folders(location)
        return read_splits(location, options) if has_splits else LeRobotReader(location, options)

    def writer(self) -> type[Writer]:
        _require_extra()
        from refold.formats.lerobot.writer import LeRobotWriter

        return LeRobotWriter

    def side_files(self, reader: Reader) -> list[str]:
        from refold.formats.lerobot.side_files import side_files

        return side_files(reader)


class LeRobotV21(LeRobot):
    """The layout that openpi and GR00T train from."""

    def writer(self) -> type[Writer]:
        _require_extra()
        from refold.formats.lerobot.writer import LeRobotV21Writer

        return LeRobotV21Writer


FORMATS.add("lerobot", LeRobot)
FORMATS.add(V21, LeRobotV21)
