"""The Zarr replay buffers of Diffusion Policy and UMI, in version 2 or 3, as a folder or a zip."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.formats.base import FORMATS
from refold.formats.recorded.base import Recordings
from refold.formats.zarr.store import buffers_at
from refold.storage import Location


class Zarr(Recordings):
    def recognises(self, location: Location) -> bool:
        return bool(buffers_at(location))

    def reader(self, location: Location, **options: Any) -> Reader:
        from refold.formats.zarr.reader import ZarrReader

        return ZarrReader(location, options)


FORMATS.add("zarr", Zarr)
