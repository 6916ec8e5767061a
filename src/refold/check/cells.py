"""Read every field that is no picture, and find what single values show: NaN, gaps and empty instructions."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from refold.check.findings import Fix
from refold.check.pieces import Piece
from refold.check.roles import is_bookkeeping, is_instruction, is_narrow
from refold.check.values import as_lanes, dimension_name, leaves
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, dense, is_boxed

_ANY_NUMBER = -1e308
"""A bound that only a missing cell fails. JSON, which stores recipes, has no infinity."""


def look_at_cells(episode: Episode, piece: Piece) -> None:
    row_texts: list[list[str]] = []
    for field in episode.schema.values():
        if field.is_picture or field.dtype == "opaque":
            continue
        with piece.guard(field=field.key):
            for frames in _chunks(episode, field, piece):
                values = episode.read([field.key], frames)[field.key]
                earlier = len(piece.findings)
                _look_at_values(values, field, frames, piece)
                if piece.is_table:
                    row_texts.append([repr(cell) for cell in _plain(values)])
                elif not (field.per_episode or is_bookkeeping(field)):
                    piece.content.update(repr(_plain(values)).encode() if is_boxed(values) else values.tobytes())
                if len(piece.findings) > earlier:
                    break
    if len(row_texts) == len(episode.schema) > 0:  # Rows that agree but for their pictures are no copies.
        digests = (hashlib.blake2b(repr(row).encode(), digest_size=8).digest() for row in zip(*row_texts, strict=True))
        piece.digests = np.frombuffer(b"".join(digests), np.uint64)


def _chunks(episode: Episode, field: Field, piece: Piece) -> Iterable[Frames]:
    """Only wide fields of numbers, such as embeddings, are too large to read at once."""
    if field.per_episode and not piece.is_table:
        return [np.arange(1)]
    if piece.is_table or is_narrow(field) or not field.is_numeric:
        return [np.arange(len(episode))]
    return episode.chunks([field.key])


def _plain(values: Array) -> list[Any]:
    """The cells as Python values whose `repr` leaves nothing out."""
    if not is_boxed(values):
        return list(values.tolist())
    return [[leaf if isinstance(leaf, str) else np.asarray(leaf).tobytes() for leaf in leaves(cell)] for cell in values]


def _look_at_values(values: Array, field: Field, frames: Frames, piece: Piece) -> None:
    absent: Any = np.array([cell is None for cell in values]) if is_boxed(values) else np.zeros(len(frames), bool)
    if is_narrow(field):
        lanes = as_lanes(values, field)
        if piece.is_table:  # A table has no other way to leave a float out.
            absent = np.isnan(lanes).all(axis=1)
        _report_not_finite(lanes, field, frames, piece, ~absent)
        if not field.per_episode or piece.is_table:
            piece.numbers[field.key] = lanes
    elif "float" in field.dtype:
        _look_at_wide_floats(values, field, frames, piece, ~absent)
    if field.dtype == "string":
        _look_at_texts(values, field, frames, piece)
    elif field.kind == "category" and field.names:
        names = dict(enumerate(field.names))
        numbers = [int(number) for cell in values for leaf in leaves(cell) for number in np.ravel(leaf)]
        piece.words[field.key] = [names.get(number) or str(number) for number in piece.to_count(numbers)]
    if absent.any() and not is_instruction(field):  # An absent instruction has been told as an empty one.
        piece.found("missing-values", field, "It has no value.", frames[absent], _present_only(field, piece))
        # Notes about an episode are often optional.
        piece.findings[-1] = dataclasses.replace(piece.findings[-1], is_expected=field.per_episode)


def _look_at_wide_floats(values: Array, field: Field, frames: Frames, piece: Piece, present: Array) -> None:
    stacked = None if field.is_ragged else dense(values, field)
    if stacked is not None:
        _report_not_finite(stacked.reshape(len(frames), -1), field, frames, piece, present)
        return
    finite = np.array([all(np.isfinite(leaf).all() for leaf in leaves(cell)) for cell in values], bool)
    if not finite.all():
        piece.found("not-finite", field, "It holds NaN or infinity.", frames[~finite])


def _look_at_texts(values: Array, field: Field, frames: Frames, piece: Piece) -> None:
    by_frame = [[cell] if isinstance(cell, str) else list(leaves(cell)) for cell in values]
    piece.words[field.key] = piece.to_count([text for texts in by_frame for text in texts])
    if is_instruction(field):
        blank = np.array([not "".join(texts).strip(" \t\r\n\0\xa0") for texts in by_frame])
        if blank.any():
            extent = "" if blank.all() or piece.is_table else f" in {blank.sum():,} of {len(blank):,} frames"
            piece.found("empty-instruction", field, f"The text is empty{extent}.", frames[blank])


def _present_only(field: Field, piece: Piece) -> Fix | None:
    """A list of a table's rows would be long, and would not outlive an edit of the file."""
    if not piece.is_table or field.shape:
        return None
    return Fix.of({"filter": {"where": field.key, **({"min": _ANY_NUMBER} if field.is_numeric else {})}})


def _report_not_finite(lanes: Array, field: Field, frames: Frames, piece: Piece, present: Array) -> None:
    bad = ~np.isfinite(lanes) & present[:, None]
    if bad.any():
        rows, (row, lane) = bad.any(axis=1), np.argwhere(bad)[0]
        what = f"Dimension {dimension_name(field, lane)}" if field.shape else "It"
        extent = f" {rows.sum():,} frames hold such values." if rows.sum() > 1 and not piece.is_table else ""
        value = str(lanes[row, lane]).replace("nan", "NaN")
        piece.found("not-finite", field, f"{what} is {value}.{extent}", frames[rows])
