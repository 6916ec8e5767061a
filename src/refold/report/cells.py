"""Read every field that is no picture, and find what single values show: NaN, gaps and empty instructions."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, dense, is_boxed, resolve
from refold.report.findings import Fix
from refold.report.pieces import Piece, dimension_name, is_bookkeeping

_WIDEST = 128
_ANY_NUMBER = -1e308
"""A bound that only a missing cell fails. JSON, which stores recipes, has no infinity."""
_INSTRUCTION = re.compile(r"instruction|caption|prompt|(^|[/.])(task|language)(_description)?$", re.IGNORECASE)


def is_instruction(field: Field) -> bool:
    return field.dtype == "string" and _INSTRUCTION.search(field.key) is not None


def is_narrow(field: Field) -> bool:
    """A few numbers of a fixed shape, each of which deserves statistics of its own."""
    is_plain = field.is_numeric and not (field.is_ragged or field.is_picture or "complex" in field.dtype)
    return is_plain and 0 < math.prod(side or 0 for side in field.shape) <= _WIDEST


def as_lanes(values: Array, field: Field) -> Array:
    """A fresh float64 row for each element, with NaN for one that is absent."""
    width = math.prod(side or 0 for side in field.shape)
    stacked = dense(values, field)
    if stacked is not None:
        return np.array(stacked, np.float64).reshape(-1, width)
    absent = np.full(width, np.nan)
    return np.array([absent if cell is None else np.ravel(resolve(cell)) for cell in values.flat], np.float64)


def read_lanes(episode: Episode, field: Field) -> Array:
    return as_lanes(episode.read([field.key], np.arange(len(episode)))[field.key], field)


def leaves(cell: Any) -> Iterator[Any]:
    """The strings or arrays in an element, however they are nested."""
    cell = resolve(cell)
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and is_boxed(cell)):
        for item in cell.flat if isinstance(cell, np.ndarray) else cell:
            yield from leaves(item)
    elif cell is not None:
        yield cell


def look_at_cells(episode: Episode, piece: Piece) -> None:
    row_texts: list[list[str]] = []
    for field in episode.schema.values():
        if field.is_picture or field.dtype == "opaque":
            continue
        with piece.guard(field=field.key):
            whole = field.per_episode or piece.is_table or is_narrow(field) or not field.is_numeric
            count = 1 if field.per_episode and not piece.is_table else len(episode)
            for frames in [np.arange(count)] if whole else episode.chunks([field.key]):
                values = episode.read([field.key], frames)[field.key]
                earlier = len(piece.findings)
                _look_at_values(values, field, frames, piece)
                if piece.is_table:
                    row_texts.append(
                        list(map(repr, [[*_plain(cell)] for cell in values] if is_boxed(values) else values.tolist()))
                    )
                elif not (field.per_episode or is_bookkeeping(field)):
                    piece.content.update(
                        repr([[*_plain(c)] for c in values]).encode() if is_boxed(values) else values.tobytes()
                    )
                if len(piece.findings) > earlier:
                    break
    if len(row_texts) == len(episode.schema) > 0:  # Rows that agree but for their pictures are no copies.
        digests = (hashlib.blake2b(repr(row).encode(), digest_size=8).digest() for row in zip(*row_texts, strict=True))
        piece.digests = np.frombuffer(b"".join(digests), np.uint64)


def _plain(cell: Any) -> Iterator[str | bytes]:
    return (leaf if isinstance(leaf, str) else np.asarray(leaf).tobytes() for leaf in leaves(cell))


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
        stacked = None if field.is_ragged else dense(values, field)
        if stacked is not None:
            _report_not_finite(stacked.reshape(len(frames), -1), field, frames, piece, ~absent)
        elif bad := [
            t for t, cell in zip(frames, values, strict=True) if not all(np.isfinite(x).all() for x in leaves(cell))
        ]:
            piece.found("not-finite", field, "It holds NaN or infinity.", bad)
    if field.dtype == "string":
        texts = [[cell] if isinstance(cell, str) else [*leaves(cell)] for cell in values]
        flat = [text for own in texts for text in own]
        piece.words[field.key] = flat if piece.is_table else [*dict.fromkeys(flat)]
        if is_instruction(field):
            blank = np.array([not "".join(own).strip(" \t\r\n\0\xa0") for own in texts])
            if blank.any():
                extent = "" if blank.all() or piece.is_table else f" in {blank.sum():,} of {len(blank):,} frames"
                piece.found("empty-instruction", field, f"The text is empty{extent}.", frames[blank])
            return
    elif field.kind == "category" and field.names:
        names, numbers = dict(enumerate(field.names)), [int(n) for c in values for x in leaves(c) for n in np.ravel(x)]
        numbers = numbers if piece.is_table else [*dict.fromkeys(numbers)]
        piece.words[field.key] = [names.get(number) or str(number) for number in numbers]
    if absent.any():
        piece.found("missing-values", field, "It has no value.", frames[absent], _present_only(field, piece))
        # Notes about an episode are often optional.
        piece.findings[-1] = dataclasses.replace(piece.findings[-1], is_expected=field.per_episode)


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
        piece.found(
            "not-finite", field, f"{what} is {str(lanes[row, lane]).replace('nan', 'NaN')}.{extent}", frames[rows]
        )
