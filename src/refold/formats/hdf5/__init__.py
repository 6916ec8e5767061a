"""HDF5, as one file or a folder of them: ALOHA, robomimic and its kin, Isaac Lab, ManiSkill, RoboTwin, or any other."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.errors import require
from refold.formats.base import FORMATS
from refold.formats.recorded.base import Recordings
from refold.formats.recorded.files import HDF5_SUFFIXES, holds
from refold.storage import Location


class Hdf5(Recordings):
    def recognises(self, location: Location) -> bool:
        return holds(location, lambda name: name.lower().endswith(HDF5_SUFFIXES))

    def reader(self, location: Location, **options: Any) -> Reader:
        require("h5py", "hdf5")
        from refold.formats.hdf5.reader import Hdf5Reader

        return Hdf5Reader(location, options)


FORMATS.add("hdf5", Hdf5)
