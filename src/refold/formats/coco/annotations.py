"""One picture's instances as COCO records. What no step changed is written exactly as it was read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.values import Array, resolve
from refold.errors import DataError
from refold.formats.coco.masks import run_lengths
from refold.media.outlines import OutlinedMasks, polygon_area

_INSTANCE_KEYS = ("boxes", "labels", "crowd", "instances", "masks", "keypoints")
_RECORD_KEYS = {"masks": ["segmentation"], "keypoints": ["keypoints", "num_keypoints"]}


def instance_records(
    frame: Mapping[str, Any], changed: Collection[str], originals: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """`frame` has elements under the reader's keys, and `originals` are the records that the source had."""
    values = {name: frame[name] for name in _INSTANCE_KEYS if name in frame}
    dropped = [key for name, keys in _RECORD_KEYS.items() if name not in values for key in keys]
    count = len(values["boxes"])
    for name, element in values.items():
        if element.shape[0] != count:
            raise DataError(f"it has {element.shape[0]} rows for {count} boxes. Each box needs one.", field=name)
    if "instances" in values and originals:
        originals = [originals[position] for position in values["instances"]]
    elif len(originals) != count:
        originals = [{}] * count
    records = []
    for row, original in enumerate(originals):
        record = {key: value for key, value in original.items() if key not in dropped}
        for name in (name for name in values if name in changed or not original):
            record.update(_entries(name, values[name], row, original))
        records.append(record if original else {"iscrowd": 0, "category_id": 1, **record})
    return records


def _numbers(array: Array) -> list[float]:
    # Finer than any annotation, and coarse enough to hide float32's noise.
    return [float(number) for number in np.round(np.ravel(array).astype(np.float64), 4)]


def _entries(name: str, element: Any, row: int, original: Mapping[str, Any]) -> dict[str, Any]:
    if name == "boxes":
        x1, y1, x2, y2 = element[row].astype(np.float64)
        return {
            "bbox": _numbers(np.array([x1, y1, x2 - x1, y2 - y1])),
            **_area((x2 - x1) * (y2 - y1), original, "bbox"),
        }
    if name == "labels":
        return {"category_id": int(element[row])}
    if name == "crowd":
        return {"iscrowd": int(element[row])}
    if name == "keypoints" and (original.get("keypoints") or not original):
        points = element[row][: len(original.get("keypoints", ())) // 3 or None]
        flat = [number if i % 3 < 2 else int(number) for i, number in enumerate(_numbers(points))]
        return {"keypoints": flat, "num_keypoints": int(np.count_nonzero(points[:, 2]))}
    if name == "masks" and (original.get("segmentation") or not original):
        return _segmentation(element, row, original)
    return {}


def _segmentation(masks: Any, row: int, original: Mapping[str, Any]) -> dict[str, Any]:
    polygons = masks.outlines[row] if isinstance(masks, OutlinedMasks) else None
    if polygons:
        area = _area(sum(map(polygon_area, polygons)), original, "segmentation")
        return {"segmentation": [_numbers(polygon) for polygon in polygons], **area}
    # pycocotools cannot draw an empty list of polygons, so one that left the frame becomes an empty mask.
    mask = resolve(masks)[row] if polygons is None else np.zeros(masks.shape[1:], bool)
    was = original.get("segmentation")
    compressed = not (isinstance(was, dict) and isinstance(was.get("counts"), list))
    return {"segmentation": run_lengths(mask, compressed=compressed), "area": int(np.count_nonzero(mask))}


def _area(measured: float, original: Mapping[str, Any], shape_key: str) -> dict[str, float]:
    """The stated area, grown as much as the box or the polygons have. It need not equal either's own."""
    shape = original.get(shape_key)
    before = 0.0
    if shape and isinstance(original.get("area"), int | float):
        before = (
            float(shape[2]) * float(shape[3])
            if shape_key == "bbox"
            else sum(polygon_area(np.array(p, float).reshape(-1, 2)) for p in shape)
        )
    return {"area": round(float(original["area"] * measured / before if before else measured), 4)}
