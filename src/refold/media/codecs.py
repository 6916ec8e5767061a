"""Still images to and from bytes. The format is read from the bytes, since schemas often misstate it."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from refold.data.field import Field, Shape, Size, describe_shape, shape_fits
from refold.data.values import Array, Lazy, resolve
from refold.errors import DataError, located
from refold.media import jpeg
from refold.media.warp import resolve_as_rgbx
from refold.utils import limits

Bytes = bytes | memoryview

IMAGE_FORMATS = ("jpeg", "png")
DEFAULT_JPEG_QUALITY = 95
_JPEG_LONGEST_SIDE = 65500
_JPEG_MODES: dict[int, dict[str, Any]] = {
    1: {},
    3: {"subsampling": "420"},
    4: {"subsampling": "420", "colorspace": "RGBA", "outcolorspace": "YCBCR"},  # The fourth byte is ignored.
}
_SIGNATURES = {b"\xff\xd8\xff": "jpeg", b"\x89PNG\r\n\x1a\n": "png"}
_PNG_END = b"IEND\xaeB`\x82"
_MODES = {"L": ("uint8", 1), "LA": ("uint8", 2), "RGBA": ("uint8", 4), "I;16": ("uint16", 1), "F": ("float32", 1)}
_OTHER_FORMATS = ("BMP", "GIF", "TIFF", "WEBP")


def sniff_format(data: Bytes) -> str | None:
    head = bytes(data[:8])
    return _SIGNATURES.get(head[:3]) or _SIGNATURES.get(head)


def can_hold(image_format: str, field: Field) -> bool:
    """Whether every element of `field` can be stored in this format."""
    if len(field.shape) not in (2, 3) or field.channels_first:
        return False
    if image_format == "jpeg":
        small_enough = max(field.size or (0, 0)) <= _JPEG_LONGEST_SIDE
        return field.dtype == "uint8" and field.channels in (1, 3) and small_enough
    if field.dtype == "float32":
        return field.channels == 1
    return field.dtype in ("uint8", "uint16") and field.channels in (1, 2, 3, 4, None)


def with_fitting_encoding(field: Field) -> Field:
    """The field as it must be stored after a change: in its own format if that still fits, else losslessly."""
    if field.encoding not in IMAGE_FORMATS:
        return field
    # JPEG would invent distances and labels along every edge.
    too_lossy = field.encoding == "jpeg" and field.kind in ("depth", "mask")
    if (can_hold(field.encoding, field) and not too_lossy) or len(field.shape) > 3:
        return field
    return field.replace(encoding="png" if can_hold("png", field) else None, quality=None)


def check_pixel_limit(size: Size) -> None:
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        raise DataError(
            f"an image of {size[0]}x{size[1]} is past the limit of {limits.IMAGE_PIXELS // 10**6} megapixels."
        )


class EncodedImage(Lazy):
    """The bytes of one stored image. If it reaches a writer unchanged, these bytes are what is written."""

    def __init__(self, data: Bytes, field: Field, frame: int | None = None) -> None:
        self.data = data
        self.field = field
        self._place = located(field=field.key, frame=frame)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if not self.field.is_ragged:
            return self.field.fixed_shape
        with self._place:
            return (*image_size(self.data), *(side or 3 for side in self.field.shape[2:]))

    def compute(self) -> Array:
        with self._place:
            return decode_image(self.data, self.field)

    def rgbx_decoder(self) -> Callable[[Array], object] | None:
        is_colour = self.field.dtype == "uint8" and self.field.shape[2:] == (3,)
        if self._array is not None or not is_colour or sniff_format(self.data) != "jpeg":
            return None
        with self._place:
            _checked_size(self.data, self.field)
        return self._decode_rgbx

    def _decode_rgbx(self, into: Array) -> None:
        with self._place:
            _decode_jpeg(self.data, self.field, "RGBX", into)


class SwappedImage(Lazy):
    """A stored image whose red and blue are swapped. Its bytes are never copied, since they would carry that along."""

    def __init__(self, data: Bytes, field: Field, frame: int | None = None) -> None:
        self._stored, self._place = EncodedImage(data, field, frame), located(field=field.key, frame=frame)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored.shape

    def compute(self) -> Array:
        data, field = self._stored.data, self._stored.field
        if sniff_format(data) != "jpeg":
            return np.ascontiguousarray(self._stored.compute()[..., ::-1])
        with self._place:
            _checked_size(data, field)
            return _decode_jpeg(data, field, "BGR")


def image_size(data: Bytes) -> Size:
    """Height and width, from the header alone."""
    image_format = sniff_format(data)
    try:
        if image_format == "jpeg":
            height, width = jpeg.size_of(data)
        elif image_format == "png":
            width, height = struct.unpack_from(">II", data, 16)
        else:
            width, height = _open_other(data).size
    except Exception as error:
        raise _corrupt(image_format, error) from None
    check_pixel_limit((height, width))
    return height, width


def sniff_picture(data: bytes) -> tuple[str, Shape, str] | None:
    """The dtype, shape and format."""
    from PIL import Image

    try:
        size = image_size(data)
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF", "BMP", "WEBP"))
    except Exception:  # Whoever reads this frame will be told.
        return None
    mode = "I;16" if image.mode == "I" and image.format == "PNG" else image.mode
    dtype, channels = {**_MODES, "I": ("int32", 1)}.get(mode, ("uint8", 3))
    return dtype, (*size, channels), sniff_format(data) or ("tiff" if image.format == "TIFF" else "png")


def has_end(data: Bytes) -> bool:
    """Whether a JPEG or a PNG ends as its format does, found without decoding it."""
    return jpeg.has_end(data) if sniff_format(data) == "jpeg" else bytes(data[-8:]) == _PNG_END


def _checked_size(data: Bytes, field: Field) -> Size:
    size = image_size(data)
    if not shape_fits(size, field.shape[:2]):
        raise DataError(
            f"the image is {size[0]}x{size[1]}, but the schema says {describe_shape(field.shape)}. "
            "Fix the image or the schema.",
            cause="mismatch",
        )
    return size


def decode_image(data: Bytes, field: Field) -> Array:
    """Decode to the field's dtype and channels. JPEG pixels equal TensorFlow's."""
    size, image_format = _checked_size(data, field), sniff_format(data)
    if image_format == "jpeg":
        pixels = _decode_jpeg(data, field, {1: "GRAY", 4: "RGBA"}.get(field.channels or 3, "RGB"))
    else:
        pixels = _decode_other(data, image_format)
    pixels = _as_declared(pixels.reshape(*size, -1), field)
    return pixels[..., 0] if len(field.shape) == 2 else pixels


def _decode_jpeg(data: Bytes, field: Field, colours: str, into: Array | None = None) -> Array:
    try:
        return jpeg.decode(data, field.key, colours, into)
    except Exception as error:
        raise _corrupt("jpeg", error) from None


def _decode_other(data: Bytes, image_format: str | None) -> Array:
    try:
        if image_format == "png":
            import imagecodecs

            return imagecodecs.png_decode(bytes(data))
        image = _open_other(data)
        return np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK", "1") else image)
    except Exception as error:
        raise _corrupt(image_format, error) from None


def _as_declared(pixels: Array, field: Field) -> Array:
    found, wanted = pixels.shape[2], field.channels
    if field.dtype == "float32" and pixels.dtype == np.uint8 and found == 4:
        return pixels.view("<f4")
    if pixels.dtype == field.dtype:
        if wanted in (found, None):
            return pixels
        colours = pixels[..., :1] if found < 3 else pixels[..., :3]
        if wanted == 1 and (colours == colours[..., :1]).all():
            return colours[..., :1]
        if wanted in (3, 4):
            colours = np.broadcast_to(colours, (*pixels.shape[:2], 3))
            opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
            alpha = pixels[..., -1:] if found in (2, 4) else opaque
            return np.concatenate([colours, alpha][: wanted - 2], axis=2)
    raise DataError(
        f"the image holds {found} channels of {pixels.dtype}, but the schema says {field.describe()}. "
        "Fix the image or the schema.",
        cause="mismatch",
    )


def encode_images(elements: Sequence[Any] | Array, field: Field) -> list[Bytes]:
    """The bytes that `encode_image` gives for each, and sooner where all await the same resampling."""
    together = resolve_as_rgbx(elements) if field.encoding == "jpeg" else None
    if together is None:
        return [encode_image(element, field) for element in elements]
    return [_encode_jpeg(pixels, field) for pixels in together]


def encode_image(element: Any, field: Field) -> Bytes:
    """The bytes to store for one element. An absent one gives none, and an unchanged one its own."""
    if element is None:
        return b""
    if isinstance(element, EncodedImage) and field.quality is None:
        same_declaration = element.field.encoding == field.encoding and not field.encoding_chosen
        if same_declaration or sniff_format(element.data) == field.encoding:
            return element.data
    pixels = resolve(element)
    pixels = pixels.ravel().reshape(*pixels.shape[:2], -1)  # The codecs want plain strides, even on an axis of one.
    if field.encoding == "jpeg":
        return _encode_jpeg(pixels, field)
    import imagecodecs

    if pixels.dtype == np.float32:
        pixels = pixels.view(np.uint8)  # TFDS's convention: the float's four bytes are RGBA.
    # On camera frames, run-length deflate is several times faster than the default and no larger.
    return bytes(imagecodecs.png_encode(pixels, level=1, strategy=imagecodecs.PNG.STRATEGY.RLE))


def _encode_jpeg(pixels: Array, field: Field) -> bytes:
    """Byte for byte what TFDS writes. simplejpeg would use the fast DCT below quality 96, even if told not to."""
    import imagecodecs

    return bytes(
        imagecodecs.jpeg8_encode(pixels, field.quality or DEFAULT_JPEG_QUALITY, **_JPEG_MODES[pixels.shape[2]])
    )


def _open_other(data: Bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_OTHER_FORMATS)


def _corrupt(image_format: str | None, error: Exception) -> DataError:
    if image_format is None:
        return DataError(
            "the image is corrupt: its bytes are neither JPEG, PNG nor another known format.", cause="undecodable"
        )
    return DataError(f"the {image_format.upper()} image is corrupt ({error}).", cause="undecodable")
