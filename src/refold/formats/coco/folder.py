"""A plain folder of images."""

from __future__ import annotations

from functools import partial

from refold.data.dataset import Reader
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.errors import listing, warn
from refold.formats.coco.columns import StoredElement, image_field, load_picture, shards_of
from refold.formats.coco.finding import is_image_name
from refold.storage import Location


class ImageFolderReader(Reader):
    """The fields are `image`, and `file_name` relative to the folder. Episodes are in the order of the names."""

    format = "images"

    def __init__(self, location: Location) -> None:
        self.location = self.folder = location
        self.name = location.resolve().name
        found = location.files(deep=True)
        self.files = {name: info for name, info in found.items() if is_image_name(name)}
        if others := [name for name in found if name not in self.files and "/." not in f"/{name}"]:
            warn(f"{location} also holds files that are not images, which are left out: {listing(others, 4)}.")
        self._names = list(self.files)
        self.shards = {"train": shards_of(self._names)}
        self.schema = Schema([image_field(self._names), Field("file_name", "text", "string")])

    def episode(self, split: str, index: int) -> Episode:
        name, image = self._names[index], self.schema["image"]
        columns = {
            "image": StoredElement(image, partial(load_picture, self.folder / name, image)),
            "file_name": StoredElement(self.schema["file_name"], lambda: name),
        }
        place = {"file": self.folder / name, "split": split, "episode": index}
        return Episode(self.schema, columns, 1, place, {"coco": {"image": {"id": index + 1, "file_name": name}}})
