"""A link, opened as the dataset that its trainer sees."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.data.history import LINK_FILE
from refold.errors import UsageError, require
from refold.formats.base import FORMATS, Format, Writer, refuse_options
from refold.storage import Location


class Link(Format):
    def recognises(self, location: Location) -> bool:
        return location.is_folder() and (location / LINK_FILE).exists()

    def reader(self, location: Location, **options: Any) -> Reader:
        refuse_options("a link", options)
        require("pyarrow.parquet", "lerobot")
        from refold.linking.reader import LinkReader

        return LinkReader(location)

    def writer(self) -> type[Writer]:
        raise UsageError("a link is made by `refold link`. To store its frames, choose a format with --to.")


FORMATS.add("link", Link)
