"""`apply_batch` with `tokenize`, beside the bare `tokenizers` batch call that yields the same padded arrays.

It downloads three tokenizers, and takes CLIP's merge list from REFOLD_SAMPLES if that is set. No two texts of a
batch are the same. The bare call does not clean CLIP's text, which refold must.
"""

import itertools
import os
import random
from pathlib import Path

import numpy as np
import tokenizers

import refold
from benchmarks.harness import best_seconds, report
from refold.tokens import clip

PAD_TOKENS = {
    "google-t5/t5-small": "<pad>",
    "google-bert/bert-base-uncased": "[PAD]",
    "openai-community/gpt2": "<|endoftext|>",
}
TARGET = 1.3
# Below this, the cost of any call to `apply_batch` outweighs the tokenizer's. Such sizes are shown without a target.
TRAINING_BATCH = 256


def instructions(count):
    words = itertools.product(
        ["Pick up", "Slide", "Carefully lift", "Push", "Grab", "Turn over"],
        ["red", "small green", "striped", "wooden", "leftmost", "transparent", "blue"],
        ["cup", "screwdriver", "dish towel", "block", "aubergine", "spoon", "marker pen"],
        ["", "and put it in the sink", "then stop", "and leave it next to the 2 plates on the top shelf"],
        ["", "slowly", "with the left arm", "please"],
    )
    return [" ".join(filter(None, chosen)) + "." for chosen in random.Random(0).sample(list(words), count)]


def bare_call(tokenizer, pad_token, length):
    pad_id = tokenizer.compile().token_to_id(pad_token) if hasattr(tokenizer, "compile") else None
    if pad_id is None:
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad_token), length=length)
        if length:
            tokenizer.enable_truncation(length)
        encode = tokenizer.encode_batch_fast
    else:
        tokenizer.padding = tokenizers.Padding(pad_id=pad_id, length=length)
        tokenizer.truncation = tokenizers.Truncation(length) if length else None
        encode = tokenizer.compile().encode_batch

    def call(texts):
        encodings = encode(texts)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        return ids, np.array([encoding.attention_mask for encoding in encodings], bool)

    return call


def compare(label, name, pad_token, length):
    options = {"padding": "max_length", "max_length": length} if length else {}
    step = {"keys": ["text"], "tokenizer": name, "pad_token": pad_token, **options}
    recipe = refold.Recipe.from_dict([{"tokenize": step}])
    definition = recipe.transforms[0].definition
    is_clip = definition.format == "clip"
    source = clip.tokenizer_json(definition.text) if is_clip else definition.text
    bare = bare_call(tokenizers.Tokenizer.from_str(source), pad_token, length)
    for count in (32, 256, 4096):
        texts = instructions(count)
        samples = [{"text": text} for text in texts]
        texts = [text.lower() for text in texts] if is_clip else texts
        batch, _ = recipe.apply_batch(samples)
        np.testing.assert_equal((batch["text"], batch["text_mask"]), bare(texts))
        contenders = [lambda samples=samples: recipe.apply_batch(samples), lambda texts=texts: bare(texts)]
        ours, theirs = best_seconds(contenders, rounds=25, calls=max(1, 1024 // count))
        report(
            f"{label}, {count} texts padded to {length or 'the longest'}",
            ours / theirs,
            "times the bare call",
            f"{ours * 1e3:.2f} ms against {theirs * 1e3:.2f} ms",
            at_most=TARGET if count >= TRAINING_BATCH else None,
        )


def main():
    print(f"tokenizers {tokenizers.__version__}")
    cases = [(name, name, pad_token) for name, pad_token in PAD_TOKENS.items()]
    if os.environ.get("REFOLD_SAMPLES"):
        cases.append(("CLIP", Path(os.environ["REFOLD_SAMPLES"], "data/clip/bpe_simple_vocab_16e6.txt.gz"), clip.PAD))
    for case in cases:
        for length in (None, 48):
            compare(*case, length)
