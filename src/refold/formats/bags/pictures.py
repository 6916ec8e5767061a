"""The pixels of raw and compressed image messages. Colour becomes RGB."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable

import av
import numpy as np

from refold.data.field import Field
from refold.data.values import Array, Lazy
from refold.errors import DataError, located
from refold.formats.bags.container import corrupt
from refold.formats.bags.messages import Decoded, bytes_in
from refold.media.codecs import EncodedImage, SwappedImage, check_pixel_limit, decode_image, sniff_picture
from refold.media.video.pixels import reformat

_COLOURS = re.compile(r"(rgba?|bgra?|mono)(8|16)")
_OPENCV = re.compile(r"(8|16|32|64)([USF])C([1-4]?)")
_BAYER = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)")
_PACKED_YUV = {"yuv422": "uyvy422", "uyvy": "uyvy422", "yuv422_yuy2": "yuyv422", "yuyv": "yuyv422", "yuy2": "yuyv422"}
_PLANAR_YUV = ("nv12", "nv21")
_DEPTH_HEADER = struct.Struct("<4xff")


def field_of(key: str, message: Decoded) -> Field:
    """Of the pictures that are like this message's."""
    if stored := _plain_file(message):
        dtype, shape, encoding = stored
        encoding = "" if _is_swapped(message) else encoding
    else:
        pixels = _pixels(message)
        dtype, shape, encoding = pixels.dtype.name, pixels.shape, ""
    said = str(message.get("encoding") or message.get("format") or "")
    has_one_plane = shape[2:] in ((), (1,))
    if has_one_plane and dtype != "uint8" and ("depth" in key.lower() or not said.startswith("mono")):
        unit = "m" if dtype.startswith("float") else "mm" if dtype == "uint16" else None
        return Field(key, "depth", dtype, shape[:2], encoding or None, unit=unit)
    return Field(key, "image", dtype, (*shape, 1)[:3], encoding or None)


def picture_of(message: Decoded, field: Field, frame: int) -> Lazy:
    if field.encoding or (field.channels == 3 and "format" in message and _is_swapped(message)):
        return (EncodedImage if field.encoding else SwappedImage)(bytes_in(message).tobytes(), field, frame)
    return _Picture(lambda: _pixels(message), field, frame)


class _Picture(Lazy):
    def __init__(self, pixels: Callable[[], Array], field: Field, frame: int) -> None:
        self._pixels, self._field, self._frame = pixels, field, frame

    @property
    def shape(self) -> tuple[int, ...]:
        return self._field.fixed_shape

    def compute(self) -> Array:
        with located(field=self._field.key, frame=self._frame):
            pixels = np.atleast_3d(self._pixels())
            if (pixels.shape, pixels.dtype.name) != ((*self.shape, 1)[:3], self._field.dtype):
                message = f"the picture is {pixels.dtype} {pixels.shape}, and the first was {self._field.describe()}."
                raise DataError(f"{message} Read such recordings apart.", cause="mismatch")
            return np.ascontiguousarray(pixels.reshape(self.shape))


def _plain_file(message: Decoded) -> tuple[str, tuple[int | None, ...], str] | None:
    """The dtype, shape and format, if the message holds an ordinary image file."""
    said = message.get("format")
    if said is None or "compressedDepth" in said or _BAYER.match(said):
        return None
    if (found := sniff_picture(bytes_in(message).tobytes())) is None:
        raise corrupt(f"a picture of the format {said!r} is neither JPEG nor PNG")
    return found


def _is_swapped(message: Decoded) -> bool:
    """The format ends in the order that OpenCV's encoder was given, and that assumes BGR."""
    return "compressed rgb" in message["format"]


def _pixels(message: Decoded) -> Array:
    try:
        if "format" not in message:
            return _raw(message)
        data, said = bytes_in(message).tobytes(), message["format"]
        if "compressedDepth" in said:
            return _compressed_depth(data, said)
        pixels = _decoded(data)
        return _demosaiced(pixels[..., 0], said) if _BAYER.match(said) else pixels
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, struct.error, av.FFmpegError) as error:
        raise corrupt(f"a picture's bytes do not fit its size ({error})") from None


def _decoded(data: bytes) -> Array:
    if (found := sniff_picture(data)) is None:
        raise ValueError("it is no image file")
    return decode_image(data, Field("", "image", *found))


def _raw(message: Decoded) -> Array:
    height, width, name = int(message["height"]), int(message["width"]), str(message["encoding"])
    check_pixel_limit((height, width))
    data, order = bytes_in(message), ">" if message.get("is_bigendian") else "<"

    def rows(count: int, dtype: str, values: int) -> Array:
        length = values * np.dtype(dtype).itemsize
        step = max(int(message.get("step") or 0), length)
        lines = np.ndarray((count, length), np.uint8, data, strides=(step, 1))
        return np.ascontiguousarray(lines).view(order + dtype).astype(dtype, copy=False)

    if name.lower() in _PACKED_YUV:
        return _converted(_PACKED_YUV[name.lower()], height, width, rows(height, "u1", 2 * width))
    if name.lower() in _PLANAR_YUV:
        return _converted(name.lower(), height, width, *np.split(rows(height * 3 // 2, "u1", width), [height]))
    if match := _BAYER.fullmatch(name):
        return _demosaiced(rows(height, f"u{int(match[2]) // 8}", width), name)
    if match := _COLOURS.fullmatch(name):
        dtype, channels, is_bgr = f"u{int(match[2]) // 8}", 1 if match[1] == "mono" else len(match[1]), name[0] == "b"
    elif match := _OPENCV.fullmatch(name):
        dtype, channels = f"{match[2].lower().replace('s', 'i')}{int(match[1]) // 8}", int(match[3] or 1)
        is_bgr = dtype == "u1" and channels >= 3  # As OpenCV has its colours.
    else:
        raise DataError(f"refold does not know the image encoding {name!r}. Leave the topic out.")
    pixels = rows(height, dtype, width * channels).reshape(height, width, channels)
    if is_bgr and channels == 3 and dtype == "u1":
        return _converted("bgr24", height, width, pixels.reshape(height, -1))
    return pixels[..., [2, 1, 0, 3][:channels]] if is_bgr else pixels


def _demosaiced(mosaic: Array, name: str) -> Array:
    match = _BAYER.match(name)
    assert match
    is_wide = mosaic.dtype.itemsize == 2
    form = f"bayer_{match[1]}{'16le' if is_wide else 8}"
    return _converted(
        form, *mosaic.shape, np.ascontiguousarray(mosaic).view(np.uint8), into="rgb48le" if is_wide else "rgb24"
    )


def _converted(form: str, height: int, width: int, *planes: Array, into: str = "rgb24") -> Array:
    if form != "bgr24" and (width % 2 or (height % 2 and "422" not in form)):
        raise ValueError(f"{form} needs even sides")
    frame = av.VideoFrame(width, height, form)
    for plane, rows in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: len(rows), : rows.shape[1]] = rows  # type: ignore[call-overload]
    return reformat(frame, into).to_ndarray()


def _compressed_depth(data: bytes, said: str) -> Array:
    scale, offset = _DEPTH_HEADER.unpack_from(data)
    body = data[_DEPTH_HEADER.size :]
    values = _rvl(body) if "rvl" in said else _decoded(body)[..., 0]
    if not said.startswith("32FC1"):
        return values
    with np.errstate(divide="ignore"):
        return np.where(
            values > 0, np.float32(scale) / (values.astype(np.float32) - np.float32(offset)), np.float32("nan")
        )


def _rvl(data: bytes) -> Array:
    """Runs of zeros and of differences, in numbers of three bits to a nibble, whose fourth says that more follow."""
    width, height = struct.unpack_from("<II", data)
    check_pixel_limit((height, width))
    words = np.frombuffer(data, "<u4", (len(data) - 8) // 4, 8)
    nibbles = (words[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15).ravel().astype(np.int64)
    starts = np.flatnonzero(np.concatenate([[True], nibbles[:-1] < 8]))
    places = np.arange(len(nibbles)) - np.repeat(starts, np.diff(starts, append=len(nibbles)))
    numbers = np.add.reduceat((nibbles & 7) << 3 * places.clip(max=20), starts)
    steps, has_depth = np.zeros(height * width, np.int64), np.zeros(height * width, bool)
    pixel = position = 0
    while pixel < len(steps):
        zeros, count = numbers[position : position + 2].tolist()
        run, coded = slice(pixel + zeros, pixel + zeros + count), numbers[position + 2 : position + 2 + count]
        steps[run], has_depth[run] = (coded >> 1) ^ -(coded & 1), True
        pixel, position = run.stop, position + 2 + count
    return np.asarray((steps.cumsum() * has_depth).astype(np.uint16).reshape(height, width))
