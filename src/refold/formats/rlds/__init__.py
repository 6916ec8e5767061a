"""RLDS: a TFDS dataset whose records are episodes. Neither TensorFlow nor TFDS is used."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.formats.base import FORMATS, Format, Writer, refuse_options
from refold.formats.rlds.folders import holds_rlds
from refold.storage import Location


class Rlds(Format):
    def recognises(self, location: Location) -> bool:
        return holds_rlds(location)

    def reader(self, location: Location, **options: Any) -> Reader:
        from refold.formats.rlds.reader import RldsReader

        refuse_options("RLDS", options)
        return RldsReader(location)

    def writer(self) -> type[Writer]:
        from refold.formats.rlds.writer import RldsWriter

        return RldsWriter

    def side_files(self, reader: Reader) -> list[str]:
        from refold.formats.rlds.side_files import side_files

        return side_files(reader)


FORMATS.add("rlds", Rlds)
