"""Colour changes as one affine map of RGB, so that a picture is rounded once."""

from __future__ import annotations

import cmath
import math
from typing import NamedTuple

import numpy as np

from refold.data.values import Array, Lazy, resolve
from refold.media.floats import PRODUCT_LIMIT, round_into, scratch
from refold.media.resample import to_dtype

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)
_LUMA = _TO_YIQ[0].astype(np.float32)
_ROW = 12
"""Four pixels go through the matrix side by side, because BLAS is slow with rows of three."""
_IN_YIQ = (np.diag([1, 0, 0]), np.diag([0, 1, 1]), np.array([[0, 0, 0], [0, 0, 1], [0, -1, 0]]))
_PARTS = np.dstack([np.kron(np.eye(_ROW // 3), (_FROM_YIQ @ part @ _TO_YIQ).T) for part in _IN_YIQ]).astype(np.float32)
"""The matrix is a sum of three: a pixel's grey, its colour, and its colour a quarter turn on."""


class Jitter(NamedTuple):
    brightness: float
    contrast: float
    saturation: float
    hue: float
    """In turns. A positive one takes red towards yellow."""


def jitter(image: Array | Lazy, by: Jitter, *, channels_first: bool = False) -> Array:
    """Alpha is kept, and a grey picture has no saturation or hue to change."""
    source = resolve(image)
    pixels = np.moveaxis(source, 0, -1) if channels_first else np.atleast_3d(source)
    count = 3 if pixels.shape[2] >= 3 else 1
    result = _vary(pixels[..., :count], by) if pixels.size else pixels[..., :count]
    if count < pixels.shape[2]:
        result = np.concatenate([result, pixels[..., count:]], axis=2)
    return np.moveaxis(result, -1, 0) if channels_first else result.reshape(source.shape)


def _vary(colours: Array, by: Jitter) -> Array:
    height, width, count = colours.shape
    pieces = math.ceil(colours.size * _ROW / (PRODUCT_LIMIT - _ROW**2))
    shape = (pieces, math.ceil(colours.size / (pieces * _ROW)), _ROW)
    rows, varied_rows = scratch("colours", shape), scratch("varied colours", shape)
    floats = np.ndarray(colours.shape, np.float32, rows)
    varied = np.ndarray(colours.shape, np.float32, varied_rows)
    floats[...] = colours
    rows.ravel()[colours.size :] = 0
    gain, totals = by.brightness * by.contrast, np.add.reduce(floats)
    if count == 3:
        turn = cmath.rect(gain * by.saturation, math.tau * by.hue)
        np.matmul(rows, _PARTS @ np.array([gain, turn.real, turn.imag], np.float32), out=varied_rows)
        totals = totals @ _LUMA
    else:
        np.multiply(floats, gain, out=varied)
    varied += by.brightness * (1 - by.contrast) * float(np.add.reduce(totals, None)) / (height * width)
    if colours.dtype != np.uint8:
        return to_dtype(varied, colours.dtype)
    result = np.empty(colours.shape, np.uint8)
    round_into(varied, result, clip=True)
    return result
