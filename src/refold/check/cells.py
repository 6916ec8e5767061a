"""Read every field that is no picture, and find what single values show: NaN, gaps and empty instructions."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from refold.check.block import BlockResult
from refold.check.findings import Fix
from refold.check.values import as_matrix, is_low_dim, leaves
from refold.data.episode import Episode
from refold.data.field import Field, dimension_name
from refold.data.roles import is_bookkeeping
from refold.data.values import Array, Frames, dense, is_boxed

_ANY_NUMBER = -1e308
"""A bound that only a missing cell fails. JSON, which stores recipes, has no infinity."""


def check_cells(episode: Episode, result: BlockResult) -> None:
    row_texts: list[list[str]] = []
    for field in episode.schema.values():
        if field.is_picture or field.dtype == "opaque":
            continue
        with result.catch_damage(field=field.key):
            for frames in _chunks(episode, field, result):
                values = episode.read([field.key], frames)[field.key]
                earlier = len(result.findings)
                _check_values(values, field, frames, result)
                if result.is_table:
                    row_texts.append([repr(cell) for cell in _plain(values)])
                elif not (field.per_episode or is_bookkeeping(field)):
                    result.content.update(repr(_plain(values)).encode() if is_boxed(values) else values.tobytes())
                if len(result.findings) > earlier:
                    break
    if len(row_texts) == len(episode.schema) > 0:  # Rows that agree but for their pictures are no copies.
        digests = (hashlib.blake2b(repr(row).encode(), digest_size=8).digest() for row in zip(*row_texts, strict=True))
        result.digests = np.frombuffer(b"".join(digests), np.uint64)


def _chunks(episode: Episode, field: Field, result: BlockResult) -> Iterable[Frames]:
    """Only wide fields of numbers, such as embeddings, are too large to read at once."""
    if field.per_episode and not result.is_table:
        return [np.arange(1)]
    if result.is_table or is_low_dim(field) or not field.is_numeric:
        return [np.arange(len(episode))]
    return episode.chunks([field.key])


def _plain(values: Array) -> list[Any]:
    """The cells as Python values whose `repr` leaves nothing out."""
    if not is_boxed(values):
        return list(values.tolist())
    return [[leaf if isinstance(leaf, str) else np.asarray(leaf).tobytes() for leaf in leaves(cell)] for cell in values]


def _check_values(values: Array, field: Field, frames: Frames, result: BlockResult) -> None:
    absent: Any = np.array([cell is None for cell in values]) if is_boxed(values) else np.zeros(len(frames), bool)
    if is_low_dim(field):
        matrix = as_matrix(values, field)
        if result.is_table:  # A table has no other way to leave a float out.
            absent = np.isnan(matrix).all(axis=1)
        _report_not_finite(matrix, field, frames, result, ~absent)
        if not field.per_episode or result.is_table:
            result.numbers[field.key] = matrix
    elif "float" in field.dtype and not field.is_ragged and (stacked := dense(values, field)) is not None:
        _report_not_finite(stacked.reshape(len(frames), -1), field, frames, result, ~absent)
    elif "float" in field.dtype:
        finite = np.array([all(np.isfinite(leaf).all() for leaf in leaves(cell)) for cell in values], bool)
        if not finite.all():
            result.report("not-finite", field, "It holds NaN or infinity.", frames[~finite])
    if field.dtype == "string":
        _check_texts(values, field, frames, result)
    elif field.kind == "category" and field.names:
        names = dict(enumerate(field.names))
        numbers = [int(number) for cell in values for leaf in leaves(cell) for number in np.ravel(leaf)]
        result.words[field.key] = [names.get(number) or str(number) for number in result.to_count(numbers)]
    if absent.any() and field.role != "instruction":  # An absent instruction has been told as an empty one.
        fix = _present_only(field, result)
        # Notes about an episode are often optional.
        result.report("missing-values", field, "It has no value.", frames[absent], fix, is_expected=field.per_episode)


def _check_texts(values: Array, field: Field, frames: Frames, result: BlockResult) -> None:
    by_frame = [[cell] if isinstance(cell, str) else list(leaves(cell)) for cell in values]
    result.words[field.key] = result.to_count([text for texts in by_frame for text in texts])
    if field.role == "instruction":
        blank = np.array([not "".join(texts).strip(" \t\r\n\0\xa0") for texts in by_frame])
        if blank.any():
            extent = "" if blank.all() or result.is_table else f" in {blank.sum():,} of {len(blank):,} frames"
            result.report("empty-instruction", field, f"The text is empty{extent}.", frames[blank])


def _present_only(field: Field, result: BlockResult) -> Fix | None:
    """A list of a table's rows would be long, and would not outlive an edit of the file."""
    if not result.is_table or field.shape:
        return None
    return Fix.of({"filter": {"where": field.key, **({"min": _ANY_NUMBER} if field.is_numeric else {})}})


def _report_not_finite(matrix: Array, field: Field, frames: Frames, result: BlockResult, present: Array) -> None:
    bad = ~np.isfinite(matrix) & present[:, None]
    if bad.any():
        rows, (row, dim) = bad.any(axis=1), np.argwhere(bad)[0]
        what = f"Dimension {dimension_name(field, dim)}" if field.shape else "It"
        extent = f" {rows.sum():,} frames hold such values." if rows.sum() > 1 and not result.is_table else ""
        value = str(matrix[row, dim]).replace("nan", "NaN")
        result.report("not-finite", field, f"{what} is {value}.{extent}", frames[rows])
