"""CLIP's tokenizer, from its merge list. The `tokenizers` library does the merging; the cleaning is done here."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence

from refold.errors import UsageError, require

BEGIN, END = "<|startoftext|>", "<|endoftext|>"
PAD = "!"
"""Id 0. It is a real token too, so only the mask tells padding from text."""
WORD_END = "</w>"

_MERGES_USED = 48_894
_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = [chr(point) for point in (*_VISIBLE_BYTES, *range(256, 512 - len(_VISIBLE_BYTES)))]
_SYMBOLS = [*_BYTES, *(symbol + WORD_END for symbol in _BYTES)]
_PLAIN_BYTES = bytes(set(range(32, 127)) - {ord("&")})


def used_merges(text: str) -> str:
    """The lines of a merge list that CLIP uses, checked."""
    lines = text.splitlines()
    known = set(_SYMBOLS)
    first = 0 if lines and _is_merge(lines[0].split(), known) else 1
    merges = []
    for number, line in enumerate(lines[first : first + _MERGES_USED], first + 1):
        if pair := line.split():
            if not _is_merge(pair, known):
                raise UsageError("this is no merge of two known symbols. Is the file CLIP's merge list?", line=number)
            known.add("".join(pair))
            merges.append(" ".join(pair))
    if not any(merge.endswith(WORD_END) for merge in merges):
        raise UsageError(f"no merge ends in {WORD_END}, so this is not CLIP's merge list. Name a tokenizer.json.")
    return "\n".join(merges)


def _is_merge(pair: Sequence[str], known: set[str]) -> bool:
    return len(pair) == 2 and known.issuperset(pair)


def tokenizer_json(merges: str) -> str:
    """A `tokenizer.json` for cleaned text, in the format that every release of the library reads."""
    pairs = merges.split("\n")
    tokens = [*_SYMBOLS, *(pair.replace(" ", "") for pair in pairs), BEGIN, END]
    ids = {token: position for position, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _PIECES}, "behavior": "Removed", "invert": True}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": ids[token], "content": token, "special": True, **flags} for token in (BEGIN, END)],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
            "model": {"type": "BPE", "vocab": ids, "merges": pairs, "end_of_word_suffix": WORD_END},
            "post_processor": {"type": "BertProcessing", "cls": [BEGIN, ids[BEGIN]], "sep": [END, ids[END]]},
            "decoder": as_bytes,
        }
    )


def clean(texts: Sequence[str]) -> list[str]:
    """Fix, unescape and lower-case. CLIP also collapses white space, which splitting drops anyway."""
    # ftfy takes many times as long as tokenizing, and changes nothing in plain text.
    if not _is_plain("".join(texts)):
        fix_text = require("ftfy", "text").fix_text
        texts = [text if _is_plain(text) else html.unescape(html.unescape(fix_text(text))) for text in texts]
    return list(map(str.lower, texts))


def _is_plain(text: str) -> bool:
    return text.isascii() and not text.encode().translate(None, _PLAIN_BYTES)
