"""COCO captions and instances, and plain folders of images. Each picture is an episode of one frame."""

from __future__ import annotations

from typing import Any

from refold.data.dataset import Reader
from refold.errors import UsageError, listing
from refold.formats.base import FORMATS, Format, Writer, refuse_options
from refold.formats.coco.finding import annotation_files, holds_images
from refold.storage import Location, as_location


class Coco(Format):
    FALLBACK_RANK = 2

    def recognises(self, location: Location) -> bool:
        return bool(annotation_files(location))

    def reader(self, location: Location, **options: Any) -> Reader:
        from refold.formats.coco.reader import CocoReader

        images = options.pop("images", None)
        if options:
            raise UsageError(f"COCO has only the option 'images', but got {listing(options)}.")
        return CocoReader(location, None if images is None else as_location(images).as_source())

    def writer(self) -> type[Writer]:
        from refold.formats.coco.writer import CocoWriter

        return CocoWriter


class ImageFolder(Coco):
    """It is written as COCO without annotations, which is the same images and a list of them."""

    FALLBACK_RANK = 4

    def recognises(self, location: Location) -> bool:
        return holds_images(location)

    def reader(self, location: Location, **options: Any) -> Reader:
        from refold.formats.coco.folder import ImageFolderReader

        refuse_options("a folder of images", options)
        return ImageFolderReader(location)


FORMATS.add("coco", Coco)
FORMATS.add("images", ImageFolder)
