"""Image files as people have them, of any mode and orientation, as RGB. The pixels equal Pillow's."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from refold.data.field import Field
from refold.data.values import Array, Lazy
from refold.errors import DataError, located
from refold.media.codecs import EncodedImage, check_pixel_limit

Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Only raster formats: Pillow would hand some others to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION = 0x0112


class Photograph(Lazy):
    def __init__(
        self, data: bytes, key: str, background: Colour = WHITE, *, upright: bool = True, name: str | None = None
    ) -> None:
        """With `upright` false, the EXIF orientation is ignored."""
        self.data = data
        self._place = located(field=key, **({"file": name} if name else {}))
        self._background = background
        with self._place:
            image = self._open()
            # Looking for a PNG's EXIF decodes it, so look only where there is some.
            has_exif = upright and (image.format != "PNG" or b"eXIf" in data or b"Raw profile type exif" in data)
            self.orientation = self._guarded(lambda: image.getexif().get(_ORIENTATION, 1)) if has_exif else 1
        self._size = image.size if self.orientation in (5, 6, 7, 8) and image.format != "TIFF" else image.size[::-1]
        eight_bits = image.format == "JPEG" or (image.format == "PNG" and data[24] == 8)
        self.is_plain = eight_bits and image.mode in ("RGB", "L") and not image.has_transparency_data
        is_deep = image.mode.startswith(("I", "F")) or (image.format == "PNG" and data[24] > 8)
        self.has_more_than_rgb = is_deep or image.has_transparency_data
        self.is_plain &= self.orientation not in range(2, 9)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._size, 3)

    def compute(self) -> Array:
        with self._place:
            pixels: Array = self._guarded(self._decode)
        return pixels

    def as_element(self, field: Field) -> Lazy:
        """Itself, or its bytes where any decoder would show the same picture, so that writers can copy them."""
        return _PlainPhotograph(self, field) if self.is_plain else self

    def _open(self) -> Any:
        from PIL import Image

        image = self._guarded(lambda: Image.open(io.BytesIO(self.data), formats=_FORMATS))
        check_pixel_limit(image.size[::-1])
        return image

    def _decode(self) -> Array:
        from PIL import Image, ImageOps

        image = self._open()
        if self.orientation != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, self._background), image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))

    @staticmethod
    def _guarded(action: Any) -> Any:
        try:
            return action()
        except MemoryError:
            raise
        except Exception as error:
            cause = "its format is unknown" if "cannot identify" in str(error) else error
            raise DataError(
                f"the image is corrupt ({cause}). Replace or remove the file.", cause="undecodable"
            ) from None


class _PlainPhotograph(EncodedImage):
    def __init__(self, photograph: Photograph, field: Field) -> None:
        super().__init__(photograph.data, field)
        self._photograph = photograph
        self.__dict__["shape"] = photograph.shape

    def compute(self) -> Array:
        return self._photograph.compute()

    def rgbx_decoder(self) -> None:
        """That decoder rounds as TensorFlow does, so pixels would depend on which pictures are read together."""
