"""An action's ids as a language model's answer to a prompt, as in pi0-FAST."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from refold.data.field import Field, mask_key
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, UsageError, warn
from refold.tokens.tokenizer import shared_tokenizer
from refold.transforms.base import pick, require_unused, transform
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import option
from refold.transforms.text.tokenize import WithTokenizer


@transform("answer_tokens")
class AnswerTokens(WithTokenizer):
    """Write an action's ids as a language model's answer, and add the prompt and the answer as one padded sequence.

    The answer is `before`, the ids moved to the end of the vocabulary, `after` and the end token. `INTO_mask` is
    false for padding, and `INTO_loss_mask` is true for the answer. The robot has no action, so it gets none of these.
    The inverse takes what the model generated, with or without the prompt, and is exact.

    Example:
        answer_tokens: {key: action, prompt: task, tokenizer: google/paligemma-3b-pt-224, max_length: 250}
    """

    key: str = option(about="The ids of `fast_tokens` or `discretize`, counted from 0.")
    prompt: str = option(about="The ids of `tokenize`.")
    max_length: int = option(about="Of the sequence. A longer one is cut, with a warning.", ge=1, le=1 << 24)
    into: str = option("sequence", "The key of the sequence.", min_length=1)
    before: str = option("Action: ", "The text that opens the answer.", min_length=1)
    after: str = option("|", "The text that closes it.", min_length=1)
    reserved: int = option(128, "How many of the vocabulary's last ids to pass over. The action's count down.", ge=0)

    def bind(self, schema: Schema) -> Iterable[Part]:
        ids, prompt = (pick(schema, [key], ["tokens"])[0] for key in (self.key, self.prompt))
        for field in (ids, prompt):
            if field.window or len(field.shape) != 1:
                raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes one row of ids a frame.")
        tokenizer = shared_tokenizer(self.definition, None, True)
        before, after = tokenizer.encode([self.before, self.after], add_special=False)
        if tokenizer.end_id is None or not before or not after:
            raise UsageError("the tokenizer has no end token, or none for `before` or `after`. Name the model's own.")
        pad = tokenizer.end_id if tokenizer.pad_id is None else tokenizer.pad_id
        layout = _Layout(before, [*after, tokenizer.end_id], tokenizer.size - 1 - self.reserved, pad, self.max_length)

        answer = ids.derive(kind="tokens", dtype="int64", shape=(None,), fill=pad)
        yield Compute(answer, [ids], layout.answer)
        yield Undo(Compute(ids, [answer], layout.extract))
        reads = [prompt, schema[mask_key(prompt.key)], answer]
        sequence = Field(self.into, "tokens", "int64", (self.max_length,), fill=pad)
        real = Field(mask_key(self.into), dtype="bool", shape=sequence.shape)
        learnt = real.replace(key=f"{self.into}_loss_mask")
        for field, function in ((sequence, layout.joined), (real, layout.real), (learnt, layout.learnt)):
            require_unused(schema, field.key)
            yield Compute(field, reads, function)


@dataclass(frozen=True)
class _Layout:
    opening: list[int]
    closing: list[int]
    first_id: int
    """Of the action's id 0. The others count down."""
    pad_id: int
    length: int

    def answer(self, ids: Array) -> Array:
        moved = self.first_id - ids
        if (bad := (ids < 0) | (moved < 0) | np.isin(moved, self.closing)).any():
            raise DataError(
                f"the tokenizer's vocabulary has no room for the id {ids[bad][0]}. Give ids that count up from 0, and "
                "the model's own tokenizer."
            )
        return np.concatenate([self.opening, moved, self.closing]).astype(np.int64)

    def extract(self, generated: Array) -> Array:
        if generated.size and generated.dtype.kind not in "iu":
            raise DataError(f"it holds {generated.dtype}, but ids are integers. Pass the chosen ids, not their scores.")
        row, count = generated.tolist(), len(self.opening)
        start = next((at + count for at in range(len(row)) if row[at : at + count] == self.opening), None)
        if start is None:
            raise DataError(f"it lacks the ids that open an answer, {self.opening}. Discard this output.")
        stop = next((at for at in range(start, len(row)) if row[at] in self.closing), None)
        if stop is None:
            raise DataError("the answer does not end. Discard this output, and let the model generate more tokens.")
        return self.first_id - np.array(row[start:stop], np.int64)

    def joined(self, prompt: Array, is_text: Array, answer: Array) -> Array:
        ids = np.concatenate([prompt[is_text], answer])
        if len(ids) > self.length:
            warn(
                f"a prompt and its answer take more than {self.length} tokens, so the model learns an answer that is "
                "cut short. Raise `max_length`, or shorten the chunk.",
                cause="truncated",
            )
        sequence = np.full(self.length, self.pad_id, np.int64)
        sequence[: len(ids)] = ids[: self.length]
        return sequence

    def real(self, prompt: Array, is_text: Array, answer: Array) -> Array:
        return np.arange(self.length) < np.count_nonzero(is_text) + len(answer)

    def learnt(self, prompt: Array, is_text: Array, answer: Array) -> Array:
        return self.real(prompt, is_text, answer) & (np.arange(self.length) >= np.count_nonzero(is_text))
