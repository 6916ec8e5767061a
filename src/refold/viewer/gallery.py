"""The overview's pictures. Each part has a budget of bytes, so the page's size does not depend on the dataset's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from PIL import Image

from refold.check.block import source_frames_of, with_source_frames
from refold.check.check import Check
from refold.check.values import evenly_spaced
from refold.data.column import Reading
from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.errors import DataError
from refold.viewer.preview import cameras_in, data_url, output_of, preview

_MOST_CAMERAS = 8
_STILL_BYTES = 900_000
_STILL_SIDE = 384


class Still(NamedTuple):
    url: str
    label: str
    is_tiny: bool

    @classmethod
    def of(cls, image: Image.Image, label: str) -> Still:
        return cls(data_url(image), label, max(image.size) < 160)


class Pair(NamedTuple):
    key: str
    place: str
    stills: list[Still]


def _sources(check: Check, count: int) -> Iterator[tuple[str, Episode]]:
    for position in evenly_spaced(len(check.examples), count):
        split, start, _ = check.examples[position]
        with suppress(DataError):
            yield f"{split} {start}", with_source_frames(check.dataset.block(Span(split, start, start + 1)))


def _still(episode: Episode, key: str, frame: int, label: str, reading: Reading | None = None) -> list[Still]:
    with suppress(DataError):  # The findings tell of damage.
        if shown := preview(episode, key, frame, _STILL_SIDE, reading):
            image, (height, width) = shown
            return [Still.of(image, f"{label} · {height}×{width}" if label else f"{height}×{width}")]
    return []


def within_budget(pairs: Iterator[Pair]) -> list[Pair]:
    kept, size = [], 0
    for pair in pairs:
        size += sum(len(still.url) for still in pair.stills)
        if size > _STILL_BYTES:
            break
        if pair.stills:
            kept.append(pair)
    return kept


def _seed(example: int, frame: int) -> tuple[int, ...]:
    return 0, example, frame


def before_and_after(check: Check) -> Iterator[Pair]:
    """Each camera before and after the recipe, with random steps active as in training."""
    plan = check.plan
    outputs = {camera.key: output_of(plan, camera.key) for camera in cameras_in(plan.input)[:_MOST_CAMERAS]}
    if not outputs:
        return
    for number, (place, source) in enumerate(_sources(check, max(1, 6 // len(outputs)))):
        if (output := plan.run(source)) is None or not len(output):
            continue
        frame = len(output) // 2
        origin, reading = int(source_frames_of(output)[frame]), Reading(partial(_seed, number))
        for key, new_key in outputs.items():
            stills = _still(source, key, origin, "before" if plan.steps else "")
            if new_key is not None and plan.steps:
                stills += _still(output, new_key, frame, "after" if new_key == key else f"as {new_key}", reading)
            yield Pair(key, f"{place}, frame {origin}" if len(source) > 1 else place, stills)


def colour_orders(check: Check) -> Iterator[Pair]:
    """Each colour camera as `prepare` leaves it, beside itself with red and blue swapped."""
    images = [f for f in cameras_in(check.preparation.schema) if f.kind == "image" and f.channels in (3, 4, None)]
    for place, source in _sources(check, 2 if len(images) == 1 else 1):
        if not (episode := check.preparation.run(source)):
            continue
        for field in images[:_MOST_CAMERAS]:
            unmarked = episode.with_columns(episode.columns, Schema([field]))
            with suppress(DataError):
                if shown := preview(unmarked, field.key, len(episode) // 2, _STILL_SIDE):
                    image, swapped = shown[0], Image.merge("RGB", shown[0].split()[::-1])
                    stills = [Still.of(image, "as it is"), Still.of(swapped, "red and blue swapped")]
                    yield Pair(field.key, place, stills)
