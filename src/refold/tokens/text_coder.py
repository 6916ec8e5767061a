"""The strings of many frames as padded ids with their masks, and back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.data.field import Field, describe_shape
from refold.data.values import Array, box
from refold.errors import DataError, warn
from refold.tokens.definition import Side
from refold.tokens.rows import padded, unpadded
from refold.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextCoder:
    """The options of a `tokenize` step, settled against its tokenizer."""

    tokenizer: Tokenizer
    add_special: bool
    suffix: list[int]
    limit: int | None
    warns_at_limit: bool
    width: int | None
    """None leaves each frame as long as it is, for collation to pad."""
    pad_id: int
    side: Side

    def encode(self, field: Field, values: Array, earlier: Array | None = None) -> Array:
        """Ids and masks, side by side on the second axis."""
        if values.ndim > 1 or field.shape or earlier is not None:
            frames = [self._frame(values, frame, len(field.shape), earlier) for frame in range(len(values))]
            return np.stack(frames) if frames else np.empty((0, 2, *values.shape[1:]), object)
        texts = values.tolist()
        rows = self.rows(texts if all(texts) else [text or "" for text in texts])
        return np.stack(unpadded(rows) if self.width is None else padded(rows, self.width, self.pad_id, self.side), 1)

    def rows(self, texts: list[str]) -> list[list[int]]:
        rows = self.tokenizer.encode(texts, self.add_special)
        if self.warns_at_limit and self.limit and self.limit in map(len, rows):
            warn(
                f"a text fills the tokenizer's {self.limit} tokens, and any more are cut. `max_length` settles it.",
                cause="truncated",
            )
        return [(row + self.suffix)[: self.limit] for row in rows] if self.suffix else rows

    def spell(self, id: int) -> str:
        """Empty for a special token."""
        return self.tokenizer.decode([id])

    def _frame(self, values: Array, frame: int, rank: int, earlier: Array | None) -> Array:
        """The strings of one frame share a width, so that they make one array even outside a batch."""
        times = list(np.ndindex(values.shape[1:]))
        strings = [dict(_strings(values[(frame, *time)], rank)) for time in times]
        rows = self.rows([text for cell in strings for text in cell.values()])
        width = self.width or max(map(len, rows), default=0)
        encoded = zip(*padded(rows, width, self.pad_id, self.side), strict=True)
        all_ids, masks = [], []
        for time, cell in zip(times, strings, strict=True):
            shape = [max(side) + 1 for side in zip(*cell, strict=True)] or [0] * rank
            ids, mask = np.full((*shape, width), self.pad_id, np.int64), np.zeros((*shape, width), bool)
            for index in cell:
                ids[index], real = next(encoded)
                mask[index] = real & _is_real(earlier, (frame, *time, *index))
            all_ids.append(ids)
            masks.append(mask)
        return box([*all_ids, *masks], (2, *values.shape[1:]))

    def decode(self, ids: Array, mask: Array | None = None) -> Any:
        if ids.size and ids.dtype.kind not in "iu":
            raise DataError(f"it holds {ids.dtype}, but ids are integers. Pass the chosen ids, not their scores.")
        if mask is not None and mask.shape != ids.shape:
            raise DataError(
                f"it is {describe_shape(ids.shape)}, and its mask {describe_shape(mask.shape)}. Leave the mask out."
            )
        if ids.ndim > 1:
            return [self.decode(row, None if mask is None else mask[i]) for i, row in enumerate(ids)]
        if mask is None:
            # The pad id may be a real token too, so only a run of it at the padded end counts as padding.
            inward = slice(None, None, 1 if self.side == "left" else -1)
            mask = np.logical_or.accumulate(ids[inward] != self.pad_id)[inward]
        row = ids[mask.astype(bool)].tolist()
        if self.suffix and row[-len(self.suffix) :] == self.suffix:
            del row[-len(self.suffix) :]
        return self.tokenizer.decode(row)


def _strings(cell: Any, rank: int, index: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    """Each string of an element, with its place."""
    if rank == 0:
        yield index, cell or ""
    elif cell is not None:
        for position, item in enumerate(cell):
            yield from _strings(item, rank - 1, (*index, position))


def _is_real(mask: Any, index: tuple[int, ...]) -> bool:
    """Look into a mask that may cover only the first of these axes."""
    for position in index:
        mask = mask[position] if np.ndim(mask) else mask
    return mask is None or bool(mask)
