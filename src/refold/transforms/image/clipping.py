"""Cut boxes at the picture's edges, and drop the emptied ones together with the rows that go with them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, resolve
from refold.errors import DataError
from refold.media.outlines import OutlinedMasks
from refold.media.warp import Warp
from refold.transforms.ops import Compute, Part, scratch


def clip_boxes(schema: Schema, keys: Sequence[str], warp: Field) -> Iterable[Part]:
    """Clip the boxes among `keys` to the grid that `warp` leads to."""
    for points in (schema[key] for key in keys if schema[key].kind == "points"):
        if points.names and points.shape[-2:] == (len(points.names), 3):
            yield Compute(points, [points, warp], _hide_outside)
    for boxes in (schema[key] for key in keys if schema[key].kind == "boxes"):
        yield Compute(boxes, [boxes, warp], _clip)
        if len(boxes.shape) != 2:
            continue
        kept = scratch(f"kept/{boxes.key}", (None,), "bool")
        yield Compute(kept, [boxes], lambda rows: (rows[:, 2:4] > rows[:, :2]).all(axis=1))
        leader = boxes.rows or boxes.key
        for field in schema.values():
            if leader in (field.key, field.rows):
                yield Compute(field.replace(shape=(None, *field.shape[1:])), [field, kept], _take_rows, takes="lazy")


def _clip(boxes: Array, warp: Array) -> Array:
    height, width = Warp.from_array(warp).after
    clipped = np.array(boxes)
    clipped[..., :4] = boxes[..., :4].clip(0, (width, height, width, height))
    return clipped


def _hide_outside(keypoints: Array, warp: Array) -> Array:
    """COCO's mark for a key point that is not there is (0, 0, 0)."""
    height, width = Warp.from_array(warp).after
    inside = ((keypoints[..., :2] >= 0) & (keypoints[..., :2] <= (width, height))).all(axis=-1, keepdims=True)
    return np.where(inside, keypoints, 0).astype(keypoints.dtype)


def _take_rows(element: Any, kept: Array) -> Any:
    if isinstance(element, OutlinedMasks):
        return element.rows(kept)
    rows = resolve(element)
    if len(rows) != len(kept):
        raise DataError(f"it has {len(rows)} rows for {len(kept)} boxes. Each box needs one.")
    return rows[kept] if isinstance(rows, np.ndarray) else [row for row, keep in zip(rows, kept, strict=True) if keep]
