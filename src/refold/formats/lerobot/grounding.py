"""Move the boxes, points and directions in an annotation's text along with the picture that it is about."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from refold.data.values import Array
from refold.media.warp import Warp

_DIRECTIONS = {"left_of": (-1, 0), "right_of": (1, 0), "above": (0, -1), "below": (0, 1)}
_POINT_KEYS = ("point", "points", "keypoint", "keypoints", "trace", "trajectory", "waypoints", "")
_COORDINATES_IN_PROSE = re.compile(r"[\[(<]\s*-?[\d.]+\s*,\s*-?[\d.]+|<loc\d+>")
_LARGEST_FRACTION = 1.5  # A box in fractions may overhang a little, and one in pixels is never this small.


class OutOfView(Exception):
    """What the annotation points at is no longer in the picture."""


class UnknownCoordinates(Exception):
    """The text has numbers that may be positions, in a form that lerobot does not define."""


def has_coordinates(text: str) -> bool:
    return bool(_COORDINATES_IN_PROSE.search(text))


def moved_text(text: str, warp: Warp) -> str:
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError):
        answer = text
    if isinstance(answer, str) and answer != text:  # It was encoded twice.
        return json.dumps(moved_text(answer, warp))
    moved = _moved(answer, "", warp)
    return text if moved == answer else json.dumps(moved, ensure_ascii=False)


def _moved(value: Any, name: str, warp: Warp, box_format: Any = "xyxy") -> Any:
    if isinstance(value, dict):
        if {"x", "y"} <= value.keys() or value.get("point_format", "xy") != "xy":
            raise UnknownCoordinates
        return {key: _moved(item, key, warp, value.get("bbox_format", "xyxy")) for key, item in value.items()}
    if isinstance(value, str):
        if has_coordinates(value):
            raise UnknownCoordinates
        return _turned(value, warp) if name == "relation" and value in _DIRECTIONS else value
    if not isinstance(value, list) or not value:
        return value
    if all(isinstance(item, int | float) for item in value):
        if len(value) == 2 and name in _POINT_KEYS:
            return _point(np.array(value, float), warp)
        if len(value) == 4 and name not in _POINT_KEYS[:-1] and box_format in ("xyxy", "xywh"):
            return _box(np.array(value, float), warp, is_sized=box_format == "xywh")
        raise UnknownCoordinates
    if name != "detections":
        return [_moved(item, name, warp, box_format) for item in value]
    in_view = []
    for detection in value:
        try:
            in_view.append(_moved(detection, name, warp, box_format))
        except OutOfView:
            continue
    if not in_view:
        raise OutOfView
    return in_view


def _units(numbers: Array, warp: Warp) -> tuple[Array, Array]:
    """The pixels in one unit of x and of y, before and after. lerobot writes fractions, and once wrote pixels."""
    before, after = np.array(warp.before[::-1]), np.array(warp.after[::-1])
    if np.abs(numbers).max() <= _LARGEST_FRACTION:
        return before, after
    if not (numbers.reshape(-1, 2) <= before + 1).all():  # Such as a model's grid of 0 to 1000.
        raise UnknownCoordinates
    return np.ones(2), np.ones(2)


def _point(point: Array, warp: Warp) -> Any:
    before, after = _units(point, warp)
    moved = warp.points(point * before).round(6)
    if (moved < 0).any() or (moved > warp.after[::-1]).any():
        raise OutOfView
    return (moved / after).round(6).tolist()


def _box(box: Array, warp: Warp, *, is_sized: bool) -> Any:
    before, after = _units(box, warp)
    corners = box.reshape(2, 2).cumsum(axis=0) if is_sized else box.reshape(2, 2)
    whole = warp.boxes((corners * before).ravel()).reshape(2, 2).round(6)
    seen = whole.clip(0, warp.after[::-1])
    if ((seen[0] == seen[1]) & (seen != whole).any(axis=0)).any():
        raise OutOfView
    return (np.array([seen[0], seen[1] - seen[0] * is_sized]) / after).round(6).ravel().tolist()


def _turned(relation: str, warp: Warp) -> str:
    direction = warp.matrix[:2, :2] @ _DIRECTIONS[relation]
    return max(_DIRECTIONS, key=lambda name: float(direction @ _DIRECTIONS[name]))
