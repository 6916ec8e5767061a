"""Text to token ids, and back."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt, PrivateAttr, StrictInt, field_serializer, field_validator

from refold.data.episode import Episode
from refold.data.field import Field, mask_key
from refold.data.schema import Schema
from refold.data.values import Array, is_boxed
from refold.errors import UsageError
from refold.tokens import definition as definitions
from refold.tokens.definition import Definition, Side
from refold.tokens.text_coder import TextCoder
from refold.tokens.tokenizer import Tokenizer, shared_tokenizer
from refold.transforms.base import Transform, transform
from refold.transforms.limits import ComputeWithLimits, TextLimit
from refold.transforms.ops import Compute, Move, Note, Part, StepContext, Undo, scratch
from refold.transforms.options import Keys, option
from refold.transforms.text.strings import pick_text

_MOST_TOKENS = 1 << 24


class WithTokenizer(Transform):
    """A step that names a tokenizer. A saved recipe holds it, and a fingerprint covers its content."""

    tokenizer: Any = option(
        about="A Hugging Face name (`NAME@REVISION` pins it), a folder, a `tokenizer.json`, CLIP's merge list or, "
        "in Python, a tokenizer object."
    )

    _definition: Definition | None = PrivateAttr(None)

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_or_snapshot(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike):
            given = os.fspath(given)
        elif not isinstance(given, Definition):
            given = definitions.from_object(given)
        if not given:
            raise ValueError("expected a name, a path, a tokenizers.Tokenizer or a fast tokenizer of transformers")
        return given

    @field_serializer("tokenizer")
    def _name(self, tokenizer: str | Definition) -> str:
        return tokenizer if isinstance(tokenizer, str) else f"tokenizer {tokenizer.digest}"

    @property
    def definition(self) -> Definition:
        """Read on first need and then kept, so that what is saved is what ran."""
        if self._definition is None:
            given = self.tokenizer
            self._definition = definitions.from_name(given) if isinstance(given, str) else given
        return self._definition

    def identity(self) -> Any:
        return {self.step_name: {**self.to_dict()[self.step_name], "tokenizer": self.definition.digest}}

    def assets(self) -> Mapping[str, Any]:
        return {self._name(self.tokenizer): self.definition.pack()}

    def with_assets(self, assets: Mapping[str, Any]) -> Transform:
        if not isinstance(self.tokenizer, str) or self.tokenizer not in assets:
            return self
        step = self.model_copy()
        step._definition = Definition.unpack(assets[self.tokenizer])
        return step


@transform("tokenize")
class Tokenize(WithTokenizer):
    """Replace each string by a row of int64 ids, and add `KEY_mask`. A saved recipe holds the tokenizer.

    The inverse decodes without special tokens, and loses what the tokenizer loses.

    Example:
        tokenize: {keys: [language_instruction], tokenizer: google-t5/t5-small, max_length: 16, padding: max_length}
    """

    keys: Keys = option(about="Names or globs.")
    max_length: PositiveInt | None = option(
        None, "Longer rows are cut, keeping their special tokens. By default the tokenizer's limit.", le=_MOST_TOKENS
    )
    padding: Literal["longest", "max_length"] = option("longest", "Pad to the batch's longest row, or to `max_length`.")
    padding_side: Side | None = option(None, "By default the tokenizer's own, or else right.")
    pad_token: str | StrictInt | None = option(None, "A token or its id. By default the tokenizer's own.")
    add_special: bool = option(True, "Add the tokenizer's begin and end markers.")
    parse_special: bool | None = option(
        None, "Read a special token's name in the text as that token. By default true, except for CLIP's merge list."
    )
    suffix: str | tuple[StrictInt, ...] | None = option(
        None, "Text that is encoded on its own, or ids, to end each row. It is the first to be cut by `max_length`."
    )

    def bind(self, schema: Schema) -> Iterable[Part]:
        fields = pick_text(schema, self.keys)
        coder = self._coder()
        if self.pad_token is None and coder.tokenizer.pad_id is None:
            yield Note(f"the tokenizer has no pad token, so id {coder.pad_id} pads. Choose one with `pad_token`.")
        for text in fields:
            shape = (*text.shape, coder.width)
            tokens = text.derive(
                kind="tokens", dtype="int64", shape=shape, rows=text.rows, fill=coder.pad_id, fill_side=coder.side
            )
            mask = tokens.replace(key=mask_key(text.key), kind="array", dtype="bool", fill=0, role=None)
            earlier = [_checked_mask(schema[mask.key], text)] if mask.key in schema else []
            both = scratch(text.key)
            limits = partial(self._limits, coder)
            yield ComputeWithLimits(both, [text, *earlier], partial(coder.encode, text), takes="columns", limits=limits)
            yield Compute(tokens, [both], _ids_of, takes="columns")
            yield Compute(mask, [both], _mask_of, takes="columns")
            for field in earlier:
                yield Undo(Compute(field, [mask], partial(np.any, axis=-1), takes="arrays"), math.inf)
            if not earlier:
                yield Undo(Move(drop=[mask.key]))
            yield Undo(_Decode(text, [tokens], coder.decode, mask=mask), math.inf)

    def _limits(self, coder: TextCoder) -> list[TextLimit]:
        uncut = dataclasses.replace(coder, tokenizer=self._tokenizer(None), limit=None)
        return [TextLimit(coder.limit, "max_length", coder.rows, uncut.rows, coder.spell)]

    def _tokenizer(self, limit: int | None) -> Tokenizer:
        parse_special = self.definition.format != "clip" if self.parse_special is None else self.parse_special
        return shared_tokenizer(self.definition, limit, parse_special)

    def _coder(self) -> TextCoder:
        definition = self.definition
        limit = self.max_length or definition.max_length
        if self.padding == "max_length" and limit is None:
            raise UsageError("the tokenizer has no length of its own to pad to. Set `max_length`.")
        tokenizer = self._tokenizer(limit)
        markers = tokenizer.marker_count if self.add_special else 0
        if limit is not None and limit <= markers:
            raise UsageError(f"the {markers} special tokens leave no room for text in {limit}. Raise `max_length`.")
        if isinstance(self.suffix, str):
            (suffix,) = tokenizer.encode([self.suffix], add_special=False)
            if not suffix:
                raise UsageError(f"the tokenizer makes no token of the suffix {self.suffix!r}. Give ids, or remove it.")
        else:
            suffix = [tokenizer.id_of(id) for id in self.suffix or ()]
        chosen = None if self.pad_token is None else tokenizer.id_of(self.pad_token)
        return TextCoder(
            tokenizer,
            self.add_special,
            suffix,
            limit,
            warns_at_limit=self.max_length is None,
            width=limit if self.padding == "max_length" else None,
            pad_id=next(id for id in (chosen, tokenizer.pad_id, tokenizer.end_id, 0) if id is not None),
            side=self.padding_side or definition.padding_side,
        )


def _checked_mask(mask: Field, text: Field) -> Field:
    own, covered = mask.window + mask.shape, text.window + text.shape
    agree = all(a == b or None in (a, b) for a, b in zip(own, covered, strict=False))
    if mask.dtype != "bool" or len(own) > len(covered) or not agree:
        raise UsageError(f"{mask.key!r} is {mask.describe()}, which is no mask of {text.key!r}. Rename or drop it.")
    return mask


def _ids_of(both: Array) -> Array:
    return both[:, 0]


def _mask_of(both: Array) -> Array:
    return both[:, 1] if is_boxed(both) else both[:, 1].astype(bool)


@dataclass(frozen=True, kw_only=True)
class _Decode(Compute):
    """Reads the mask too where the caller has one. A model's own output comes without."""

    mask: Field

    def run(self, episode: Episode, context: StepContext) -> Episode:
        reads = [*self.reads, self.mask] if self.mask.key in episode.columns else self.reads
        return Compute.run(dataclasses.replace(self, reads=reads), episode, context)
