"""COCO's segmentations to masks and back. Drawing and run-length coding are pycocotools' own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from refold.data.field import Size
from refold.data.values import Array
from refold.errors import DataError
from refold.media.outlines import Outline, OutlinedMasks


def outline_of(segmentation: Any, size: Size) -> Outline:
    if isinstance(segmentation, dict):
        if tuple(segmentation["size"]) != size:
            raise ValueError(f"a run-length mask is {segmentation['size']}, but its image is {list(size)}")
        return None
    if not all(isinstance(polygon, list) and len(polygon) % 2 == 0 for polygon in segmentation or ()):
        raise ValueError("a segmentation must be run lengths, or a list of polygons [[x1, y1, x2, y2, ...]]")
    polygons = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in segmentation or ()]
    # Drawing walks along every edge, so a wild corner would take unbounded time and memory.
    if not all((np.abs(polygon) < 100 * max(size)).all() for polygon in polygons):
        raise ValueError("a polygon has a corner far outside its image")
    return [polygon for polygon in polygons if len(polygon) >= 3]


def read_masks(segmentations: Sequence[Any], size: Size) -> OutlinedMasks:
    outlines = [outline_of(segmentation, size) for segmentation in segmentations]
    return OutlinedMasks(outlines, size, partial(_draw, segmentations, outlines, size))


def _draw(segmentations: Sequence[Any], outlines: Sequence[Outline], size: Size) -> Array:
    masks = np.zeros((len(outlines), *size), np.uint8)
    for mask, segmentation, polygons in zip(masks, segmentations, outlines, strict=True):
        try:
            if polygons:
                drawn = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], *size)
                mask[:] = coco_mask.decode(coco_mask.merge(drawn))
            elif polygons is None:
                counts = segmentation["counts"]
                if isinstance(counts, list) and sum(counts) != mask.size:
                    raise ValueError(f"its runs add up to {sum(counts)} pixels, not {mask.size}")
                runs = coco_mask.frPyObjects(segmentation, *size) if isinstance(counts, list) else segmentation
                mask[:] = coco_mask.decode(runs)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise DataError(f"a mask is damaged ({error}). Fix its annotation.", field="masks") from None
    return masks


def run_lengths(mask: Array, *, compressed: bool) -> dict[str, Any]:
    if compressed:
        counts = coco_mask.encode(np.asfortranarray(mask != 0, np.uint8))["counts"].decode()
        return {"size": list(mask.shape), "counts": counts}
    pixels = np.concatenate([[False], mask.ravel(order="F") != 0])
    changes = np.flatnonzero(pixels[1:] != pixels[:-1])
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}
