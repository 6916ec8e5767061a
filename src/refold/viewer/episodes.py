"""One episode as the page shows it: its numbers, texts and pictures, and what a recipe makes of them."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from refold.check.block import source_frames_of, with_source_frames
from refold.check.values import leaves, read_all, read_matrix
from refold.data.column import Reading
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field, element_names
from refold.data.roles import is_bookkeeping
from refold.data.splits import Span
from refold.data.values import Array, Frames, at_present
from refold.errors import RefoldError
from refold.recipe.plan import Plan
from refold.viewer.clipping import clipped_in
from refold.viewer.preview import as_jpeg, cameras_in, element_at, output_of, value_text
from refold.viewer.templates import legible

_MOST_DIMENSIONS = 1024
_LONGEST_TEXT = 4000
_LONGEST_SIDE = 1280


class ShownEpisode:
    """Whatever can be read of it. The rest is among `problems`."""

    def __init__(self, dataset: Dataset, split: str, index: int, plan: Plan | None) -> None:
        self.problems: list[str] = []
        self.episode = Episode(dataset.schema, {}, 0)
        self._plan, self._output, self._output_frames = plan, None, None
        self.cameras: list[tuple[Episode, str]] = []
        """Each of the source's, and after it what the recipe makes of it."""
        with self._trying():
            self._source = self.episode = with_source_frames(dataset.block(Span(split, index, index + 1)))
            declared = Plan(dataset.schema, [step for step in (plan.steps if plan else ()) if step.section == "fields"])
            self.episode = declared.run(self._source) or self._source
        if self.episode.columns and plan and plan.steps:
            with self._trying():
                self._output = plan.run(self._source)
                self._output_frames = source_frames_of(self._output) if self._output else np.zeros(0, np.int64)
        for camera in cameras_in(self.episode.schema) if len(self.episode) else ():
            self.cameras.append((self.episode, camera.key))
            if plan and self._output and (key := output_of(plan, camera.key)):
                self.cameras.append((self._output, key))

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except (RefoldError, OSError) as error:
            self.problems.append(legible(str(error), _LONGEST_TEXT))

    def picture(self, camera: int, frame: int, longest: int = _LONGEST_SIDE, quality: int = 85) -> bytes | str:
        """A JPEG, or why there is none."""
        episode, key = self.cameras[camera]
        if episode is self._output and self._output_frames is not None:
            if not len(found := np.flatnonzero(self._output_frames == frame)):
                return "The recipe leaves this frame out."
            frame = int(found[0])
        try:
            with np.errstate(all="ignore"):  # Random steps are active, as in training.
                return as_jpeg(episode, key, frame, longest, quality, Reading(partial(_seed, frame))) or "No picture."
        except (RefoldError, OSError) as error:
            return legible(getattr(error, "message", str(error)), 300)

    def describe(self, sampled: Frames | None = None) -> dict[str, Any]:
        """JSON. With `sampled`, its plots have only those frames."""
        episode, rows = self.episode, slice(None) if sampled is None else sampled
        shown = {field.key for field in cameras_in(episode.schema)}
        described: dict[str, Any] = {name: [] for name in ("series", "texts", "values", "omitted", "clipped")}
        for key, field in episode.schema.items() if len(episode) else ():
            with self._trying():
                if key in shown or (field.camera in shown and field.kind in ("mask", "boxes", "points")):
                    continue
                if field.dtype == "opaque":
                    described["omitted"].append(legible(key, 200))
                elif field.per_episode or len(episode) == 1:
                    value = legible(value_text(element_at(episode, key, 0), field), _LONGEST_TEXT)
                    is_task = field.role == "instruction" and not field.is_numeric
                    described["texts" if is_task else "values"].append(
                        _texts(field, [[0, value]]) if is_task else [legible(key, 200), value]
                    )
                elif not field.is_numeric or (field.kind == "category" and field.names and not field.shape):
                    described["texts"].append(_texts(field, _runs(episode, field)))
                elif not field.is_ragged and 0 < math.prod(field.fixed_shape) <= _MOST_DIMENSIONS:
                    described["series"].append(
                        _series(field, _present(read_matrix(episode, field), episode, field)[rows])
                    )
                else:
                    described["omitted"].append(legible(key, 200))
        if self._plan and self._output:
            with self._trying():
                described["clipped"] = [self._clipped(each, rows) for each in clipped_in(self._source, self._plan)]
        cameras = [
            {"key": legible(key, 200), "size": own.schema[key].size, "isAfter": own is self._output}
            for own, key in self.cameras
        ]
        kept = None if self._output_frames is None else _spans(np.unique(self._output_frames))
        more = {
            "length": len(episode),
            "cameras": cameras,
            "kept": kept,
            "problems": list(dict.fromkeys(self.problems)),
        }
        return described | more | {"sampled": None if sampled is None else sampled.tolist()}

    def _clipped(self, clipped: Any, rows: Any) -> dict[str, Any]:
        amounts = np.zeros((len(self.episode), clipped.amounts.shape[1]))
        amounts[source_frames_of(clipped.before)] = clipped.amounts
        return _series(clipped.field, amounts[rows]) | {
            "step": clipped.step,
            "isInSourceUnits": clipped.is_in_source_units,
            "frames": np.count_nonzero(amounts, axis=0).tolist(),
            "most": np.nan_to_num(np.abs(amounts).max(axis=0)).tolist(),
        }


def _seed(frame: int, _: int) -> tuple[int, ...]:
    return 0, 0, frame


def _present(matrix: Array, episode: Episode, field: Field) -> Array:
    """Of a link's chunks, the row for the frame itself."""
    rows = matrix.reshape(len(episode), *field.window, -1)
    return at_present(rows, field)


def _series(field: Field, matrix: Array) -> dict[str, Any]:
    is_named = field.dimension_names and len(field.shape) < 2
    names = field.dimension_names or () if is_named else [name[len(field.key) + 1 :] for name in element_names(field)]
    return {
        "key": legible(field.key, 200),
        "role": field.role,
        "unit": legible(field.unit or "", 20),
        "names": [legible(name, 100) for name in names],
        "isNamed": bool(is_named),
        "isBookkeeping": is_bookkeeping(field),
        "data": base64.b64encode(np.ascontiguousarray(matrix.T, "<f4").data).decode(),
    }


def _texts(field: Field, runs: list[list[Any]]) -> dict[str, Any]:
    return {"key": legible(field.key, 200), "isInstruction": field.role == "instruction", "runs": runs}


def _runs(episode: Episode, field: Field) -> list[list[Any]]:
    """Each text with the frame at which it starts."""
    cells = read_all(episode, field.key)
    texts = (value_text(cell, field) if field.is_numeric else ", ".join(map(str, leaves(cell))) for cell in cells)
    groups = groupby(enumerate(texts), lambda pair: pair[1])
    return [[next(own)[0], legible(text, _LONGEST_TEXT)] for text, own in groups]


def _spans(frames: Frames) -> list[list[int]]:
    """The first and the last of each run."""
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
    return [[int(run[0]), int(run[-1])] for run in runs if len(run)]
