"""The one-frame columns of a picture's episode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from refold.data.column import Column, Reading
from refold.data.dataset import Shard
from refold.data.field import Field, Size, describe_shape
from refold.data.values import Array, Frames, Lazy, box
from refold.errors import DataError, located, warn
from refold.media.photographs import Photograph
from refold.storage import Location

_EPISODES_PER_SHARD = 256


class StoredElement(Column):
    """An element as the source has it, made when it is first read."""

    def __init__(self, field: Field, make: Callable[[], Any]) -> None:
        self.key = field.key
        self.frame_bytes = field.nominal_bytes
        self._make = make

    @cached_property
    def _element(self) -> Any:
        with located(field=self.key):
            try:
                return self._make()
            except DataError:
                raise
            except (KeyError, TypeError, ValueError, IndexError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise DataError(f"an annotation of this image is malformed ({cause}). Fix it.") from None

    def read(self, frames: Frames, reading: Reading) -> Array:
        return box([self._element] * len(frames))


def image_field(names: Iterable[str]) -> Field:
    # One format must serve all that a step changes, and only PNG loses nothing of any.
    all_jpeg = all(name.lower().endswith((".jpg", ".jpeg")) for name in names)
    return Field("image", "image", "uint8", (None, None, 3), "jpeg" if all_jpeg else "png")


def load_picture(file: Location, field: Field, annotated_size: Size | None = None) -> Lazy:
    """Annotations are drawn on the pixels as stored, so EXIF counts only where their size shows that it did."""
    if not file.exists():
        raise DataError("the image is missing. Restore it, or leave it out with `refold run --skip-bad`.")
    data = file.read()
    for upright in (False, True) if annotated_size else (True,):
        photograph = Photograph(data, field.key, upright=upright)
        if annotated_size in (None, photograph.shape[:2]):
            if photograph.has_more_than_rgb:
                warn(
                    f"{file.parent} has images with transparency or over 8 bits. They are read as 8-bit RGB, on white."
                )
            return photograph.as_element(field)
    raise DataError(
        f"the image is {describe_shape(photograph.shape[:2])}, but its annotations were made for "
        f"{describe_shape(annotated_size or ())}. Use the original image, or fix `height` and `width`."
    )


def shards_of(files: Sequence[str], shared: Sequence[str] = ()) -> list[Shard]:
    """`files` has the image of each episode."""
    runs = (files[start : start + _EPISODES_PER_SHARD] for start in range(0, len(files), _EPISODES_PER_SHARD))
    return [Shard(len(run), (*shared, *dict.fromkeys(run))) for run in runs]
