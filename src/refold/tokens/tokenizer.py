"""Text to ids and back, over the `tokenizers` library before and after its release 1.0."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from refold.data.values import Array
from refold.errors import DataError, UsageError, require
from refold.tokens import clip
from refold.tokens.definition import Definition

_USUAL_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")
_USUAL_END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>")


class Tokenizer:
    """Nothing in it changes once it is made, so threads may share it.

    `max_length` counts the special tokens, and cutting keeps them. With `parse_special`, the name of a special
    token in the text becomes that token.
    """

    def __init__(self, definition: Definition, max_length: int | None, parse_special: bool) -> None:
        library = require("tokenizers", "text")
        self._is_clip = definition.format == "clip"
        if self._is_clip:
            require("ftfy", "text")
        try:
            spec = library.Tokenizer.from_str(
                clip.tokenizer_json(definition.text) if self._is_clip else definition.text
            )
            if hasattr(spec, "compile"):
                if max_length:
                    spec.truncation = library.Truncation(max_length, direction=definition.truncation_side)
                self._backend = spec.compile()
                self._encode = functools.partial(self._backend.encode_batch, encode_special_tokens=not parse_special)
            else:
                if max_length:
                    spec.enable_truncation(max_length, direction=definition.truncation_side)
                spec.encode_special_tokens = not parse_special
                # The fast call, which leaves out offsets, came with tokenizers 0.20.
                self._backend, self._encode = spec, getattr(spec, "encode_batch_fast", spec.encode_batch)
        except Exception as error:  # The library raises bare Exception.
            raise UsageError(
                f"tokenizers {library.__version__} cannot load this tokenizer ({error}). "
                "If a newer release wrote it, upgrade tokenizers."
            ) from error
        self.marker_count = len(self.encode([""])[0])
        self.pad_id = self._first_id([definition.pad_token] if definition.pad_token else _USUAL_PAD_TOKENS)
        self.end_id = self._first_id(_USUAL_END_TOKENS)

    @property
    def size(self) -> int:
        """Without the tokens that were added to the trained vocabulary."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    def id_of(self, token: str | int) -> int:
        found = self._backend.token_to_id(token) if isinstance(token, str) else token
        if found is None or not self._has(found):
            raise UsageError(f"the tokenizer has no token {token!r}. Give one of its vocabulary, or that token's id.")
        return int(found)

    def encode(self, texts: Sequence[str], add_special: bool = True) -> list[list[int]]:
        """Equal texts may share one list."""
        distinct = dict.fromkeys(texts)
        if len(distinct) == len(texts):
            return self._encode_each(texts, add_special)
        # Most frames of an episode repeat its instruction.
        rows = dict(zip(distinct, self._encode_each([*distinct], add_special), strict=True))
        return [rows[text] for text in texts]

    def encode_arrays(self, texts: Sequence[str]) -> list[Array]:
        """Without special tokens, for texts that a program made and that need no checking."""
        encodings = self._encode(texts, add_special_tokens=False)
        if encodings and hasattr(encodings[0], "ids_dlpack"):  # Since tokenizers 1.0. It spares a list of Python ints.
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def _encode_each(self, texts: Sequence[str], add_special: bool) -> list[list[int]]:
        texts = clip.clean(texts) if self._is_clip else texts
        try:
            # tokenizers 0.19 would take such a text, and put a replacement character in it.
            "".join(texts).encode()
        except UnicodeEncodeError:
            text = next(text for text in texts if text.encode(errors="replace").decode() != text)
            raise DataError(f"{reprlib.repr(text)} is not valid UTF-8. Fix it with a `map` step.") from None
        return [encoding.ids for encoding in self._encode(texts, add_special_tokens=add_special)]

    def decode(self, ids: list[int]) -> str:
        """Without special tokens. CLIP's text ends at its first end marker."""
        if self._is_clip and self.end_id in ids:
            ids = ids[: ids.index(self.end_id)]
        for id in ids:
            if not self._has(id):  # The library would pass over it.
                raise DataError(
                    f"the id {id} is outside the tokenizer's {self._backend.get_vocab_size()} tokens. "
                    "Pass the ids of this tokenizer only."
                )
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text.replace(clip.WORD_END, " ").strip() if self._is_clip else text

    def _has(self, id: int) -> bool:
        return 0 <= id < 2**32 and self._backend.id_to_token(id) is not None

    def _first_id(self, tokens: Sequence[str]) -> Any:
        return next((id for id in map(self._backend.token_to_id, tokens) if id is not None), None)


# Building one takes a good part of a second, and every new shape of observation plans the recipe again.
shared_tokenizer = functools.lru_cache(maxsize=8)(Tokenizer)
