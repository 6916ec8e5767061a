"""LeRobot: rows in Parquet and cameras in MP4. Neither lerobot nor PyTorch is used."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.errors import require
from refold.formats.base import FORMATS, Format, Writer, refuse_options
from refold.formats.lerobot.layout import INFO_FILE, V21, split_folders
from refold.storage import Location


def _require_extra() -> None:
    for module in ("pyarrow.parquet", "av"):
        require(module, "lerobot")


class LeRobot(Format):
    """Reads v2.0, v2.1 and v3.0, and writes v3.0."""

    def recognises(self, location: Location) -> bool:
        return location.is_folder() and ((location / INFO_FILE).exists() or bool(split_folders(location)))

    def reader(self, location: Location, **options: Any) -> Reader:
        _require_extra()
        from refold.formats.lerobot.reader import LeRobotReader, read_splits

        refuse_options("LeRobot", options)
        return LeRobotReader(location) if (location / INFO_FILE).exists() else read_splits(location)

    def writer(self) -> type[Writer]:
        _require_extra()
        from refold.formats.lerobot.writer import LeRobotWriter

        return LeRobotWriter


class LeRobotV21(LeRobot):
    """The layout that openpi and GR00T train from."""

    def writer(self) -> type[Writer]:
        _require_extra()
        from refold.formats.lerobot.writer import LeRobotV21Writer

        return LeRobotV21Writer


FORMATS.add("lerobot", LeRobot)
FORMATS.add(V21, LeRobotV21)
