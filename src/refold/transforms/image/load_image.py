"""Read the image files that a field of paths names."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Annotated

import pydantic

from refold.data.field import Field
from refold.data.kinds import attach_cameras
from refold.data.schema import Schema
from refold.data.values import Lazy
from refold.errors import DataError, UsageError
from refold.media.photographs import WHITE, Photograph
from refold.storage import as_location
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Compute, Move, Part
from refold.transforms.options import Keys, option

Byte = Annotated[int, pydantic.Field(ge=0, le=255)]


@transform("load_image")
class LoadImage(Transform):
    """Turn the path of an image file into its RGB pixels. It has no inverse.

    The picture is turned as its EXIF orientation says. Grey, palette and CMYK become RGB.

    Example:
        load_image: {keys: [image]}
    """

    keys: Keys = option(about="The fields that hold paths.")
    root: str | None = option(None, "A folder that the paths are relative to, and may not leave.")
    background: tuple[Byte, Byte, Byte] = option(WHITE, "What shows through transparent pixels.")

    @property
    def is_repeatable(self) -> bool:
        return False  # The files may change.

    def bind(self, schema: Schema) -> Iterable[Part]:
        loaded = schema
        for field in pick(schema, self.keys, ["text"]):
            if field.shape:
                raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes one path a frame.")
            image = field.derive(kind="image", dtype="uint8", shape=(None, None, 3), encoding="png")
            yield Compute(image, [field], partial(self._load, image))
            loaded = loaded.with_fields([image])
        # Only now is there a camera for loose boxes and intrinsics to belong to.
        yield Move([(key, field) for key, field in attach_cameras(loaded).items() if field != loaded[key]])

    def _load(self, image: Field, path: str) -> Lazy:
        file = as_location(path) if self.root is None else as_location(self.root) / path
        if file.info() is None or file.is_folder():
            raise DataError(f"there is no file at {file}. Fix the path, or give the option `root`.")
        return Photograph(file.read(), image.key, self.background, name=path).as_element(image)
