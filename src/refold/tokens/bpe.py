"""Byte-level BPE as GPT-2 has it: its symbols, and a trainer, which `tokenizers` has lacked since its release 1.0."""

from __future__ import annotations

import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.values import Array

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SYMBOLS = {byte: chr(byte) for byte in _PRINTABLE}
"""The character that stands for each byte in a vocabulary."""
SYMBOLS |= {byte: chr(256 + place) for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}

_BOUNDARY = -1
_PAIR = 1 << 15
_AT_ONCE = 1 << 18


def as_symbols(text: str) -> str:
    return text.encode().decode("latin-1").translate(SYMBOLS)


def count_words(texts: Iterable[str], characters: Sequence[str]) -> Counter[str]:
    """The pieces that GPT-2's pattern cuts texts of these characters into, in symbols. No merge crosses them."""

    def of_category(letter: str) -> str:
        return re.escape("".join(each for each in characters if unicodedata.category(each)[0] == letter))

    # `re` has no Unicode categories, and counts more as white space than Unicode does.
    letter, number, space = "a" + of_category("L"), "0" + of_category("N"), "\t-\r\x85 " + of_category("Z")
    pattern = re.compile(
        f"'s|'t|'re|'ve|'m|'ll|'d| ?[{letter}]+| ?[{number}]+| ?[^{space}{letter}{number}]+"
        f"|[{space}]+(?![^{space}])|[{space}]+"
    )
    words = Counter(word for text in texts for word in pattern.findall(text))
    return Counter({as_symbols(word): count for word, count in words.items()})


def train(words: Mapping[str, int], alphabet: Sequence[str], size: int) -> tuple[list[str], list[str]]:
    """A vocabulary of at most `size`, up to 32,768, that begins with `alphabet`, and its merges.

    As in the trainer of `tokenizers`, the most frequent pair is merged next, or of several the one with the lowest
    ids, until none occurs twice.
    """
    vocabulary, merges = list(alphabet), []
    id_of = {token: id for id, token in enumerate(vocabulary)}
    ids = np.fromiter((id for word in words for id in (_BOUNDARY, *map(id_of.__getitem__, word))), np.int16)
    ids = np.append(ids, np.int16(_BOUNDARY))
    weights = np.repeat(np.array([*words.values(), 0], np.int32), [*(len(word) + 1 for word in words), 1])
    counts: Counter[int] = Counter()
    for start in range(0, len(ids) - 1, _AT_ONCE):
        counts.update(_pairs(ids, weights, np.arange(start, min(start + _AT_ONCE, len(ids) - 1))))
    queue = sorted((-count, pair) for pair, count in counts.items())
    while queue and len(vocabulary) < size:
        queued, pair = heapq.heappop(queue)
        if counts[pair] != -queued:
            heapq.heappush(queue, (-counts[pair], pair))
            continue
        if counts[pair] < 2:
            break
        left, right = divmod(pair, _PAIR)
        merges.append(f"{vocabulary[left]} {vocabulary[right]}")
        if (token := vocabulary[left] + vocabulary[right]) not in id_of:
            id_of[token] = len(vocabulary)
            vocabulary.append(token)
        at = _occurrences(ids, left, right)
        counts.subtract(_pairs(ids, weights, _around(at, -1, 0, 1)))
        ids[at] = id_of[token]
        stays = np.ones(len(ids), bool)
        stays[at + 1] = False
        ids, weights, at = ids[stays], weights[stays], at - np.arange(len(at))
        counts.update(added := _pairs(ids, weights, _around(at, -1, 0)))
        for pair in added:
            heapq.heappush(queue, (-counts[pair], pair))
    return vocabulary, merges


def _around(at: Array, *offsets: int) -> Array:
    """Each place once. They rise already, so no sorting is needed."""
    places = (at[:, None] + offsets).ravel()
    distinct: Array = places[np.diff(places, prepend=-1) > 0]
    return distinct


def _pairs(ids: Array, weights: Array, at: Array) -> dict[int, int]:
    """How often each pair begins at these places."""
    at = at[(ids[at] != _BOUNDARY) & (ids[at + 1] != _BOUNDARY)]
    pairs, which = np.unique(ids[at].astype(np.int32) * _PAIR + ids[at + 1], return_inverse=True)
    return dict(zip(pairs.tolist(), np.bincount(which, weights[at]).astype(np.int64).tolist(), strict=True))


def _occurrences(ids: Array, left: int, right: int) -> Array:
    """Where the pair begins. In a run of one id, that is at every second place."""
    at = np.flatnonzero(ids == left)
    at = at[ids[at + 1] == right]
    run_start = np.maximum.accumulate(np.where(np.diff(at, prepend=-2) > 1, at, 0))
    chosen: Array = at[(at - run_start) % 2 == 0]
    return chosen


def tokenizer_json(vocabulary: Sequence[str], merges: Sequence[str]) -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate(vocabulary)}, "merges": list(merges)}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
