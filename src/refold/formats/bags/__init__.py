"""MCAP files, ROS 2 bags and ROS 1 bags, with no ROS installed. Each recording is one episode."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.errors import require
from refold.formats.bags.finding import is_part
from refold.formats.base import FORMATS
from refold.formats.recorded.base import Recordings
from refold.formats.recorded.files import holds
from refold.storage import Location


class Bags(Recordings):
    def recognises(self, location: Location) -> bool:
        return holds(location, is_part)

    def reader(self, location: Location, **options: Any) -> Reader:
        for module in ("rosbags.typesys", "zstandard", "lz4.frame", "av"):
            require(module, "ros")
        from refold.formats.bags.reader import BagReader

        return BagReader(location, options)


FORMATS.add("bag", Bags)
