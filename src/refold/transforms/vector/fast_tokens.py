"""Chunks of actions to FAST tokens, and back."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from pydantic import FiniteFloat, PrivateAttr, field_validator, model_validator

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, dense
from refold.errors import DataError, UsageError, counted, located, warn
from refold.tokens import fast
from refold.tokens.fast import FastCoder, FastDefinition
from refold.transforms.base import FittedTransform, Scan, Transform, transform
from refold.transforms.limits import Clamping, ComputeWithLimits, Limit
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, option
from refold.transforms.vector.dimensions import pick_numbers, require_finite, restore, rounding_error, state_its_shape

_LONGEST = 2048


@transform("fast_tokens")
class FastTokens(FittedTransform):
    """Replace each chunk of normalised actions by a row of FAST's int64 ids. A saved recipe holds the tokenizer.

    Rows vary in length, so a batch pads them and adds `KEY_mask`. The inverse takes a row with or without its
    padding. It refuses an unknown id, and ids that spell another number of values than a chunk has.

    Example:
        fast_tokens: {keys: [action], vocab_size: 1024}
    """

    keys: Keys = option(about="Names or globs. Each has a `window`, or holds a chunk of (steps, dimensions).")
    tokenizer: str | None = option(None, "The folder of a FAST tokenizer. Without it, `fit` trains one.", min_length=1)
    scale: FiniteFloat = option(10, "For training one: coefficients are rounded to multiples of 1 / `scale`.", gt=0)
    vocab_size: int = option(1024, "For training one: the most ids that it may have.", ge=1, le=1 << 15)
    first_id: int = option(0, "The id of the vocabulary's first entry. pi0-FAST's is 257023.", ge=0, le=1 << 48)
    descending: bool = option(False, "Count the ids down from `first_id`, as pi0-FAST does.")

    _published: FastDefinition | None = PrivateAttr(None)

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @model_validator(mode="after")
    def _options_agree(self) -> Any:
        if self.tokenizer and (self.scale, self.vocab_size) != (10, 1024):
            raise ValueError("a `tokenizer` has its own `scale` and `vocab_size`, so remove them, or it")
        return self

    @property
    def needs_data(self) -> bool:
        return self.tokenizer is None

    @property
    def definition(self) -> FastDefinition:
        """A folder is read on first need and then kept, so that what is saved is what ran."""
        if self.tokenizer is None:
            return FastDefinition.unpack(self.state)
        if self._published is None:
            self._published = fast.read_folder(self.tokenizer)
        return self._published

    def identity(self) -> Any:
        if self.tokenizer is None:
            return self.to_dict()
        scale, min_token, bpe = self.definition
        return {self.step_name: {**self.to_dict()[self.step_name], "tokenizer": [scale, min_token, bpe.digest]}}

    def assets(self) -> Mapping[str, Any]:
        return {self.tokenizer: self.definition.pack()} if self.tokenizer else {}

    def with_assets(self, assets: Mapping[str, Any]) -> Transform:
        if self.tokenizer is None or self.tokenizer not in assets:
            return self
        step = self.model_copy()
        step._published = FastDefinition.unpack(assets[self.tokenizer])
        return step

    def fit(self, schema: Schema, scan: Scan) -> Any:
        fields = self._fields(schema)
        runs = scan([field.key for field in fields], partial(_rounded, fields, self.scale))
        return fast.fit((rows for run in runs for rows in run.values()), self.scale, self.vocab_size).pack()

    def _fields(self, schema: Schema) -> list[Field]:
        fields = pick_numbers(schema, self.keys)
        for field in fields:
            if (_chunk_shape(field)[0] or 0) > _LONGEST:
                raise UsageError(f"a chunk of {field.key!r} is past the limit of {_LONGEST} steps. Shorten it.")
        return fields

    def bind(self, schema: Schema) -> Iterable[Part]:
        coder = fast.shared_coder(self.definition, self.first_id, -1 if self.descending else 1)
        if self.descending and self.first_id < coder.size - 1:
            raise UsageError(f"counting down would pass 0, so `first_id` must be at least {coder.size - 1}.")
        for field in self._fields(schema):
            outer = len(field.window) - (len(field.shape) < 2)
            tokens = field.derive(
                kind="tokens", dtype="int64", shape=(None,), window=field.window[:outer], fill=coder.pad_id
            )
            encoder = _Encoder(coder, field)
            yield ComputeWithLimits(tokens, [field], encoder, takes="columns", limits=encoder.limits)
            # Each coefficient is off by at most a half, and at worst all those errors add up in one value.
            spread = np.abs(fast.cosines(_chunk_shape(field)[0] or 1)).sum(axis=0).max() / coder.scale
            bound = spread / 2 + rounding_error(np.asarray(spread * coder.size), field)
            yield Undo(Compute(field, [tokens], partial(_decode, coder, field)), bound)


def _chunk_shape(field: Field) -> tuple[int | None, int | None]:
    if len(field.shape) == 2:
        return field.shape[0], field.shape[1]
    if not field.window or len(field.shape) > 2:
        raise UsageError(
            f"{field.key!r} is {field.describe()}, and the step takes chunks of vectors. "
            f"Put a window before it, as in `window: {{keys: [{field.key}], future: 16}}`."
        )
    return field.window[-1], field.shape[0] if field.shape else 1


def _chunks(values: Array, field: Field, frames: Frames | None = None) -> Array:
    """With the steps and the dimensions as the last two axes."""
    chunks = dense(values, field)
    if chunks is None:
        raise DataError("it is absent, or of another length, in some frames. Leave those episodes out.")
    chunks = chunks if field.shape else chunks[..., None]
    require_finite(field, chunks, frames=frames)
    return chunks


def _rounded(fields: list[Field], scale: float, values: Mapping[str, Array], frames: Frames) -> dict[str, Array]:
    rounded = {}
    for field in fields:
        with located(field=field.key):
            rounded[field.key] = fast.coefficients(_chunks(values[field.key], field, frames), scale)
    return rounded


class _Encoder:
    """It tells of the first coefficients that it clamps, and again whenever their count has grown tenfold."""

    def __init__(self, coder: FastCoder, field: Field) -> None:
        self._coder, self._field = coder, field
        self._clamped = self._reported = 0

    def limits(self) -> list[Limit]:
        def clamped(values: Array) -> Array:
            rounded = fast.coefficients(_chunks(values, self._field), self._coder.scale)
            return np.asarray((rounded < self._coder.min_token).reshape(len(values), -1).sum(axis=1))

        return [Clamping("coefficient", clamped)]

    def __call__(self, values: Array) -> Array:
        chunks = _chunks(values, self._field)
        rows, clamped = self._coder.encode(chunks.reshape(math.prod(chunks.shape[:-2]), *chunks.shape[-2:]))
        self._clamped += clamped
        if self._clamped > 10 * self._reported:
            self._reported = self._clamped
            warn(
                f"fast_tokens has clamped {counted(self._clamped, 'coefficient')} so far to the tokenizer's least, "
                f"{self._coder.min_token}, which bends those chunks. Normalise the actions first, or fit a tokenizer.",
                cause="clamped",
                field=self._field.key,
            )
        return box(rows, chunks.shape[:-2])


def _decode(coder: FastCoder, field: Field, ids: Array) -> Array:
    steps, width = _chunk_shape(field)
    if steps is None or width is None:
        raise UsageError(f"the shape of a chunk of {field.key!r} is not known. {state_its_shape(field.key)}")
    chunk = restore(coder.decode(ids.tolist(), steps, width), field)
    return chunk if field.shape else chunk[:, 0]
