"""Resample a rectangle of an image onto a new pixel grid."""

from __future__ import annotations

import functools
import importlib.util
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from refold.data.field import Size
from refold.data.values import Array
from refold.media.separable import Band, bands_of, resample_bytes

Interpolation = Literal["lanczos3", "bicubic", "bilinear", "area", "overlap", "nearest"]
"""`area` is Pillow's BOX, which takes a pixel whole or not at all. `overlap` is OpenCV's INTER_AREA."""


class Filter(NamedTuple):
    interpolation: Interpolation = "lanczos3"
    antialias: bool = True
    truncate: bool = False
    """Cut blended integers towards zero, as a cast does, rather than round them."""
    precise: bool = False
    """Keep floats between the pass down and the pass across, where bytes are otherwise rounded and clipped."""


class Box(NamedTuple):
    """A rectangle in pixels, measured from the image's top-left corner."""

    left: float
    top: float
    right: float
    bottom: float


def resample(image: Array, box: Box, size: Size, how: Filter) -> Array:
    """Stretch `box` of an (H, W, C) image over `size`. The filter sees past the box, but not past the image."""
    if how.interpolation == "nearest":
        rows = _nearest(box.top, box.bottom, size[0], image.shape[0])
        columns = _nearest(box.left, box.right, size[1], image.shape[1])
        return image.take(rows, axis=0).take(columns, axis=1)
    rounds_once = how.precise or how.interpolation == "overlap"
    channels = image.shape[2]
    if rounds_once and image.dtype == np.uint8 and not how.truncate and 1 <= channels <= 4:
        downs = _bands(box.top, box.bottom, size[0], image.shape[0], how, 1)
        return resample_bytes(image, downs, _bands(box.left, box.right, size[1], image.shape[1], how, channels))
    native_dtype = image.dtype in (np.float32,) if how.truncate else image.dtype in (np.uint8, np.float32)
    if native_dtype and how.interpolation in _KERNELS and 1 <= channels <= 4:
        resized = _simd_backend()(image, box, size, how)
        if resized is not None:
            return resized
    return resample_with_numpy(image, box, size, how)


def _nearest(start: float, stop: float, count: int, limit: int) -> Array:
    centres = start + (np.arange(count) + 0.5) * ((stop - start) / count)
    # A centre that lies exactly between two pixels takes the later one, whatever rounding did to it.
    return (centres + 1e-7).astype(np.intp).clip(0, limit - 1)


@functools.lru_cache(maxsize=64)
def _bands(start: float, stop: float, count: int, limit: int, how: Filter, channels: int) -> list[Band]:
    return bands_of(*_weights(start, stop, count, limit, how), channels)


@functools.cache
def _simd_backend() -> Callable[[Array, Box, Size, Filter], Array | None]:
    return resample_with_cykooz if importlib.util.find_spec("cykooz_resizer") else resample_without_cykooz


_per_thread = threading.local()


def _resizer() -> Any:
    """It owns its scratch buffer, so each thread keeps one."""
    if not hasattr(_per_thread, "resizer"):
        from cykooz_resizer.rust_lib import RustResizer

        _per_thread.resizer = RustResizer()
    return _per_thread.resizer


def resample_with_cykooz(image: Array, box: Box, size: Size, how: Filter) -> Array:
    height, width, channels = image.shape
    new_image, pixel = _cykooz_pixels(image.dtype, channels)
    source, target = new_image(width, height, pixel, image.tobytes()), new_image(size[1], size[0], pixel, None)
    _resizer().resize(source, target, _cykooz_options(box, how))
    return np.ndarray((*size, channels), image.dtype, target.buffer())


@functools.cache
def _cykooz_pixels(dtype: np.dtype[Any], channels: int) -> tuple[Any, int]:
    """The library's class of images, and its number for such pixels."""
    from cykooz_resizer import PixelType, rust_lib

    return rust_lib.Image, PixelType[("U8" if dtype == np.uint8 else "F32") + (f"x{channels}" * (channels > 1))].value


@functools.cache
def can_resample_rgbx(how: Filter) -> bool:
    from PIL import __version__ as pillow

    is_plain = how.interpolation in _KERNELS and not how.truncate and not how.precise
    # cykooz reads Pillow's C structures, so only releases whose layout is known to fit will do.
    return is_plain and _simd_backend() is resample_with_cykooz and 11 <= int(pillow.split(".")[0]) <= 13


def resample_rgbx(
    decoders: Sequence[Callable[[Array], object]], before: Size, box: Box, size: Size, how: Filter
) -> Array:
    """What `resample` makes of the (H, W, 4) bytes that each decoder fills in, in one array.

    Such pixels reach the library without a copy. It works its weights out anew in every call, a third of its time,
    so the pictures take the pass down one by one, while each is in the cache, and the pass across as one tall picture.
    """
    count, resizer = len(decoders), _resizer()
    shapes = (before, (count, size[0], before[1]), (count, *size))
    decoded, halfway, result = (np.empty((*shape, 4), np.uint8) for shape in shapes)
    down = _cykooz_options(Box(0, box.top, before[1], box.bottom), how)
    across = _cykooz_options(Box(box.left, 0, box.right, count * size[0]), how)
    # Decoding empties the cache, after which Python is several times slower. So all of that comes first.
    source, *targets = map(_shared, (decoded, *halfway))
    for decode, target in zip(decoders, targets, strict=True):
        decode(decoded)
        resizer.resize_pil(source, target, down)
    resizer.resize_pil(_shared(halfway), _shared(result), across)
    return result


def _shared(pixels: Array) -> Any:
    """The array's own memory as the library takes it, which is by way of Pillow. CMYK is any four bytes."""
    from cykooz_resizer.rust_lib import PilImageWrapper
    from PIL import Image

    size = (pixels.shape[-2], math.prod(pixels.shape[:-2]))
    return PilImageWrapper(Image.frombuffer("CMYK", size, pixels, "raw", "CMYK", 0, 1))


def _cykooz_options(box: Box, how: Filter) -> Any:
    width, height = _length(box.left, box.right), _length(box.top, box.bottom)
    return _cykooz_filter(how).set_crop_box(box.left, box.top, width, height)


def _length(start: float, stop: float) -> float:
    """The library refuses a box whose start and length add up to a rounding error past the image."""
    return stop - start if start + (stop - start) <= stop else math.nextafter(stop - start, 0)


@functools.cache
def _cykooz_filter(how: Filter) -> Any:
    """The library's options are immutable: setting one gives a copy."""
    import cykooz_resizer as cykooz

    name = {"bicubic": "catmull_rom", "area": "box"}.get(how.interpolation, how.interpolation)
    algorithm = cykooz.Algorithm.convolution if how.antialias else cykooz.Algorithm.interpolation
    options = cykooz.ResizeOptions(use_alpha=False).rust_options
    return options.set_resize_alg(algorithm.value, cykooz.FilterType[name].value, 2)


def resample_without_cykooz(image: Array, box: Box, size: Size, how: Filter) -> Array | None:
    """For Linux on Arm. None for what is left to numpy."""
    import pic_scale
    from PIL import Image

    height, width, channels = image.shape
    if not how.antialias or image.dtype != np.uint8 or channels not in (1, 3):
        return None
    source = Image.fromarray(image[..., 0] if channels == 1 else image)
    shrinks_all = box == (0, 0, width, height) and size[0] <= height and size[1] <= width
    # Only here does pic-scale agree with the others. Its bilinear filter and its enlargements do not.
    if how.interpolation == "lanczos3" and shrinks_all:
        resized = pic_scale.resize(source, size[::-1], pic_scale.Resampling.LANCZOS)
    else:
        name = {"lanczos3": "LANCZOS", "area": "BOX"}.get(how.interpolation, how.interpolation.upper())
        resized = source.resize(size[::-1], Image.Resampling[name], box)
    return np.asarray(resized).reshape(*size, channels)


def resample_with_numpy(image: Array, box: Box, size: Size, how: Filter) -> Array:
    """In double precision, for any dtype and any number of channels."""
    blended = _blend_rows(image, box.top, box.bottom, size[0], how)
    blended = _blend_rows(blended.swapaxes(0, 1), box.left, box.right, size[1], how).swapaxes(0, 1)
    return to_dtype(blended, image.dtype, truncate=how.truncate)


def to_dtype(blended: Array, dtype: np.dtype[Any], *, truncate: bool = False) -> Array:
    """Blended values in the dtype that they came from, saturating at its limits."""
    if dtype.kind == "f":
        return blended.astype(dtype, order="C")
    # Without the nudge, weights that sum to 0.999... would take one off every flat region.
    whole = np.trunc(blended * (1 + 1e-12)) if truncate else np.rint(blended)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    result: Array = whole.clip(low, high).astype(dtype, order="C")
    return result


def _cubic(x: Array) -> Array:
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


_KERNELS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "area": (0.5, np.ones_like),
    "bilinear": (1, lambda x: 1 - np.abs(x)),
    "bicubic": (2, _cubic),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def _blend_rows(image: Array, start: float, stop: float, count: int, how: Filter) -> Array:
    taps, weights = _weights(start, stop, count, len(image), how)
    blended = np.zeros((count, *image.shape[1:]))
    for tap, weight in zip(taps.T, weights.T, strict=True):
        blended += image[tap] * weight[:, None, None]
    return blended


def _weights(start: float, stop: float, count: int, limit: int, how: Filter) -> tuple[Array, Array]:
    """For each new pixel along an axis, a row of the old ones that it is blended from, and a row of their weights."""
    if how.interpolation == "overlap":
        taps, weights = _overlaps(start, stop, count, limit)
    else:
        radius, kernel = _KERNELS[how.interpolation]
        step = (stop - start) / count
        widening = max(step, 1) if how.antialias else 1
        centres = start + (np.arange(count)[:, None] + 0.5) * step
        taps = np.floor(centres - radius * widening).astype(np.intp) + np.arange(math.ceil(2 * radius * widening) + 1)
        distances = (taps + 0.5 - centres) / widening
        inside = (distances > -radius) & (distances <= radius) & (taps >= 0) & (taps < limit)
        weights = np.where(inside, kernel(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    # A tap without weight points at the heaviest one, so that a NaN out of reach cannot leak in.
    return np.where(weights == 0, np.take_along_axis(taps, weights.argmax(axis=1)[:, None], axis=1), taps), weights


def _overlaps(start: float, stop: float, count: int, limit: int) -> tuple[Array, Array]:
    """The old pixels under each new one, and how much of it each covers."""
    edges = np.linspace(start, stop, count + 1).clip(0, limit)[:, None]
    first, last = np.floor(edges[:-1] + 1e-7), np.ceil(edges[1:] - 1e-7) - 1
    taps = first + np.arange((last - first).max() + 1)
    shares = np.where(taps <= last, np.minimum(taps + 1, edges[1:]) - np.maximum(taps, edges[:-1]), 0)
    return taps.astype(np.intp), shares
