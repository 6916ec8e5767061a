"""FAST: a chunk of actions as its rounded cosine transform, spelt as text, and compressed by byte-level BPE."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refold.data.values import Array
from refold.errors import DataError, UsageError, located
from refold.storage import as_location
from refold.tokens import bpe
from refold.tokens.definition import Definition, from_name, read_json
from refold.tokens.tokenizer import Tokenizer

_CONFIG_FILE = "processor_config.json"
_CODES = 0xD800
"""Each coefficient is a character, and from here on code points are not all characters."""
_BLOCK = 12_000
"""Coefficients. Fresh memory for larger temporaries would cost more than the arithmetic."""
_MOST_TRAINED_ON = 1 << 22
"""Coefficients. Past that, merges are learnt from evenly spaced chunks."""


class FastDefinition(NamedTuple):
    """A FAST tokenizer as plain data."""

    scale: float
    min_token: int
    """The coefficient that code point 0 stands for."""
    bpe: Definition

    def pack(self) -> dict[str, Any]:
        return {"scale": self.scale, "min_token": self.min_token, "bpe": self.bpe.pack()}

    @classmethod
    def unpack(cls, packed: Any) -> FastDefinition:
        given = packed if isinstance(packed, dict) else {}
        return cls(*_settings(given), Definition.unpack(given.get("bpe")))


def _settings(given: dict[str, Any]) -> tuple[float, int]:
    scale, least = given.get("scale"), given.get("min_token")
    if not isinstance(scale, int | float) or not 0 < scale < math.inf or not isinstance(least, int):
        raise UsageError(
            f"a FAST tokenizer has a positive `scale` and a whole `min_token`, but this has {scale!r} and {least!r}. "
            "Restore the file."
        )
    return float(scale), least


def read_folder(name: str) -> FastDefinition:
    """Only JSON is read. The code that a published folder also holds is left alone."""
    folder = as_location(name)
    if not (folder / _CONFIG_FILE).exists():
        raise UsageError(
            f"there is no {_CONFIG_FILE} in {folder}. Name a FAST tokenizer's folder, or leave `tokenizer` out to "
            "fit one. For a published one, run: hf download physical-intelligence/fast --local-dir FOLDER"
        )
    with located(file=folder / _CONFIG_FILE):
        settings = _settings(read_json(folder / _CONFIG_FILE))
    inner = folder / "bpe_tokenizer"  # Where transformers 5 puts it.
    return FastDefinition(*settings, from_name(str(inner if (inner / "tokenizer.json").exists() else folder)))


@functools.lru_cache(maxsize=8)
def cosines(steps: int, scale: float = 1) -> Array:
    """The orthonormal DCT-II as a matrix, with a row for each frequency. Unscaled, its transpose is its inverse."""
    frequency, step = np.ogrid[:steps, :steps]
    basis: Array = np.cos(np.pi * frequency * (2 * step + 1) / (2 * steps)) * np.sqrt(2 / steps)
    basis[0] = np.sqrt(1 / steps)
    return basis * scale


def coefficients(chunks: Array, scale: float) -> Array:
    """(..., H, D) finite numbers as rows of H * D whole ones, the lowest frequency first."""
    *lead, steps, width = chunks.shape
    scaled: Array = cosines(steps, scale) @ np.ascontiguousarray(chunks, np.float64)
    return np.rint(scaled, out=scaled).reshape(math.prod(lead), steps * width)


def _as_texts(codes: Array) -> list[str]:
    text, length = codes.astype("<u2").tobytes().decode("utf-16-le"), codes.shape[1]
    return [text[row * length : (row + 1) * length] for row in range(len(codes))]


class FastCoder:
    """Its ids are the vocabulary's, counted from `first_id` in the direction `sign`. Threads may share it."""

    def __init__(self, definition: FastDefinition, first_id: int = 0, sign: int = 1) -> None:
        self.scale, self.min_token = definition.scale, definition.min_token
        spec = json.loads(definition.bpe.text)
        splitter = spec.get("pre_tokenizer") or {}
        is_plain = not (spec.get("normalizer") or spec.get("added_tokens") or splitter.get("add_prefix_space"))
        if spec["model"].get("type") != "BPE" or splitter.get("type") != "ByteLevel" or not is_plain:
            raise UsageError("its tokenizer.json is not plain byte-level BPE, as FAST's is. Name a FAST folder.")
        vocabulary = spec["model"]["vocab"]
        self.size: int = max(vocabulary.values(), default=0) + 1
        byte_of = {symbol: byte for byte, symbol in bpe.SYMBOLS.items()}
        # FAST's trainer also enters characters that stand for no byte. No chunk is meant to get those, but
        # tokenizers 1.0 takes them for the bytes themselves, so it is given a vocabulary without them.
        ids = {token: first_id + sign * id for token, id in vocabulary.items() if byte_of.keys() >= set(token)}
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"].get("merges", ())]
        pruned = json.dumps(bpe.tokenizer_json([*ids], merges) | {"pre_tokenizer": splitter})
        self._tokenizer = Tokenizer(Definition(format="tokenizers", text=pruned), None, False)
        self._ids = np.array([*ids.values()], np.int64)
        self._bytes = {id: bytes(map(byte_of.__getitem__, token)) for token, id in ids.items()}
        lacking = {byte for symbol, byte in byte_of.items() if symbol not in vocabulary}
        self._is_lost = np.array([*(not lacking.isdisjoint(chr(code).encode()) for code in range(_CODES)), True])
        self._first_lost = int(self._is_lost.argmax())
        self.pad_id = max(self._bytes) + 1 if 0 in self._bytes else 0

    def encode(self, chunks: Array) -> tuple[list[Array], int]:
        """The ids for each of (N, H, D) chunks, and how many coefficients were raised to `min_token`, as FAST does."""
        texts: list[str] = []
        clamped, size = 0, max(1, _BLOCK * len(chunks) // max(1, chunks.size))
        for start in range(0, len(chunks), size):
            codes = coefficients(chunks[start : start + size], self.scale)
            codes -= self.min_token
            if codes.min(initial=0) < 0:
                clamped += int(np.count_nonzero(codes < 0))
                codes = codes.clip(0)
            if codes.max(initial=0) >= self._first_lost:
                self._require_symbols(codes)
            texts += _as_texts(codes)
        return [self._ids.take(row) for row in self._tokenizer.encode_arrays(texts)], clamped

    def _require_symbols(self, codes: Array) -> None:
        if (lost := self._is_lost[codes.clip(0, _CODES).astype(np.intp)]).any():
            raise DataError(
                f"the tokenizer has no symbol for the coefficient {codes[lost][0] + self.min_token:.0f}, and "
                "would drop it. Normalise the actions first, or leave `tokenizer` out and fit one to this data."
            )

    def decode(self, ids: Sequence[int], steps: int, width: int) -> Array:
        """One chunk. The row may end in padding."""
        stop = len(ids)
        while stop and ids[stop - 1] == self.pad_id:
            stop -= 1
        try:
            text = b"".join(map(self._bytes.__getitem__, ids[:stop])).decode()
        except KeyError as error:
            raise DataError(
                f"the id {error} is unknown to the tokenizer, whose ids lie between {min(self._bytes)} and "
                f"{max(self._bytes)}. Pass the action's ids only, without text or a stop token."
            ) from None
        except UnicodeDecodeError:
            raise DataError("the ids spell only part of a value. Discard this output.") from None
        if len(text) != steps * width:
            raise DataError(
                f"the ids spell {len(text)} values, but a chunk of {steps} by {width} has {steps * width}. "
                "Discard this output. If it was cut short, let the model generate more tokens."
            )
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4").reshape(steps, width)
        chunk: Array = cosines(steps).T @ ((codes + float(self.min_token)) / self.scale)
        return chunk


shared_coder = functools.lru_cache(maxsize=8)(FastCoder)


def fit(runs: Iterable[Array], scale: float, vocab_size: int) -> FastDefinition:
    """Train on runs of rows of `coefficients`. The ids are those that FAST's own trainer gives.

    That one leaves out the bytes that it did not meet, and later drops them from a chunk. Here the vocabulary ends
    with all that are needed for twice the range of the data, in place of the rarest merges if it is full.
    """
    rows, low, high = _sample(runs)
    if not rows:
        raise DataError("there are no chunks to fit the tokenizer to. Check the split and the steps before this.")
    span = high - low
    characters = [chr(code) for code in range(min(2 * span + 2, _CODES))]
    needed = set(bpe.as_symbols("".join(characters)))
    if (least := max(span + 1, len(needed.union(characters[: span + 1])))) > vocab_size:
        raise UsageError(
            f"the coefficients run from {low} to {high}, which takes {least} of the {vocab_size} ids before any merge. "
            "Normalise the actions first, lower `scale`, or raise `vocab_size`."
        )
    words = bpe.count_words((_as_texts(row[None] - low)[0] for row in rows), characters)
    alphabet = set(characters[: span + 1]).union(*words)
    spare = sorted(needed - alphabet)
    vocabulary, merges = bpe.train(words, sorted(alphabet), vocab_size - len(spare))
    text = json.dumps(bpe.tokenizer_json(vocabulary + spare, merges))
    return FastDefinition(scale, low, Definition(format="tokenizers", text=text))


def _sample(runs: Iterable[Array]) -> tuple[list[Array], int, int]:
    """Every n-th row, with n doubled whenever they grow too many, and the extremes of all rows."""
    rows: list[Array] = []
    extremes: list[int] = []
    seen, every = 0, 1
    for run in filter(len, runs):
        extremes = [min([int(run.min()), *extremes]), max([int(run.max()), *extremes])]
        rows += map(np.copy, run[-seen % every :: every])
        seen += len(run)
        while len(rows) > 1 and len(rows) * max(run.shape[1], 32) > _MOST_TRAINED_ON:
            rows, every = rows[::2], every * 2
    low, high = extremes or (0, 0)
    return rows, low, high
