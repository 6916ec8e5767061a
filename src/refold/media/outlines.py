"""Instance masks that remember the polygons they were drawn from, so that a writer can keep them as polygons."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from refold.data.field import Size
from refold.data.values import Array, Lazy
from refold.media.warp import Warp

Outline = Sequence[Array] | None
"""The (n, 2) polygons of one instance, or None for one that exists only as pixels."""


class OutlinedMasks(Lazy):
    """An (instances, height, width) stack, drawn only if someone asks for its pixels."""

    def __init__(self, outlines: Sequence[Outline], size: Size, draw: Callable[[], Array]) -> None:
        self.outlines = outlines
        self._size = size
        self._draw = draw

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.outlines), *self._size)

    def compute(self) -> Array:
        return self._draw()

    def warped(self, warp: Warp, move_pixels: Callable[[Array], Array]) -> OutlinedMasks:
        outlines = [None if polygons is None else _moved(polygons, warp) for polygons in self.outlines]
        return OutlinedMasks(outlines, warp.after, lambda: move_pixels(self.array()))

    def rows(self, kept: Array) -> OutlinedMasks:
        outlines = [outline for outline, keep in zip(self.outlines, kept, strict=True) if keep]
        return OutlinedMasks(outlines, self._size, lambda: self.array()[kept])


def polygon_area(polygon: Array) -> float:
    x, y = polygon.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


def _moved(polygons: Sequence[Array], warp: Warp) -> list[Array]:
    # What leaves the frame is cut off, as its pixels are. A later pad must not bring it back.
    cut = []
    for polygon in map(warp.points, polygons):
        for axis, limit in enumerate(warp.after[::-1]):
            polygon = _cut(polygon, polygon[:, axis])
            polygon = _cut(polygon, limit - polygon[:, axis])
        cut += [polygon] if len(polygon) >= 3 and polygon_area(polygon) > 0 else []
    return cut


def _cut(polygon: Array, clearance: Array) -> Array:
    """The part on the inner side of a line, given each corner's distance inside it."""
    inside = clearance >= 0
    if inside.all():
        return polygon
    crosses = inside != np.roll(inside, -1)
    share = clearance / np.where(crosses, clearance - np.roll(clearance, -1), 1)
    crossings = polygon + share[:, None] * (np.roll(polygon, -1, axis=0) - polygon)
    corners: Array = np.stack([polygon, crossings], axis=1)[np.stack([inside, crosses], axis=1)]
    return corners
