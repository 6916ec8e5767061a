"""Colour changes as one affine map of RGB, so that a picture is rounded once."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from refold.data.values import Array, Lazy, resolve
from refold.media.resample import to_dtype

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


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
    colours = pixels[..., :count].reshape(-1, count).astype(np.float32)
    matrix, luma = np.ones((1, 1)), np.ones(1)
    if count == 3:
        cos, sin = (by.saturation * wave(2 * math.pi * by.hue) for wave in (math.cos, math.sin))
        matrix, luma = _FROM_YIQ @ [[1, 0, 0], [0, cos, sin], [0, -sin, cos]] @ _TO_YIQ, _TO_YIQ[0]
    varied = colours @ (by.brightness * by.contrast * matrix.T).astype(np.float32)
    varied += by.brightness * (1 - by.contrast) * float((colours @ luma.astype(np.float32)).mean())
    result = to_dtype(varied, source.dtype).reshape(*pixels.shape[:2], count)
    if count < pixels.shape[2]:
        result = np.concatenate([result, pixels[..., count:]], axis=2)
    return np.moveaxis(result, -1, 0) if channels_first else result.reshape(source.shape)
