"""FAST tokens for chunks of 50 by 14, beside upstream's way at its fastest: SciPy's DCT and the bare tokenizer.

Both use one tokenizer, which is fitted here to smooth made-up actions. The targets are for the coder, with all its
checks. What a whole `apply_batch` and `invert` take is shown too.
"""

import json
import time

import numpy as np
import tokenizers
from scipy.fft import dct, idct

import refold
from benchmarks.harness import interleaved, report, report_ratio
from refold.tokens import bpe, fast

STEPS, WIDTH, BATCH = 50, 14, 256
ROUNDS = 9


class Upstream:
    def __init__(self, definition):
        model = json.loads(definition.bpe.text)["model"]
        # Without the entries that stand for no byte, which tokenizers 1.0 would give in place of the right ones.
        vocabulary = [token for token in model["vocab"] if set(token) <= set(bpe.SYMBOLS.values())]
        self.ids = [model["vocab"][token] for token in vocabulary]
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(bpe.tokenizer_json(vocabulary, model["merges"])))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.scale, self.min_token = definition.scale, definition.min_token

    def encode(self, chunks):
        codes = np.maximum(np.around(dct(chunks, axis=1, norm="ortho") * self.scale) - self.min_token, 0)
        texts = [row.tobytes().decode("utf-32-le") for row in codes.astype("<u4")]
        return [np.array(encoding.ids) for encoding in self.tokenizer.encode_batch(texts)]

    def decode(self, ids):
        codes = np.frombuffer(self.tokenizer.decode(ids).encode("utf-32-le"), "<i4") + self.min_token
        return idct(codes.reshape(STEPS, WIDTH) / self.scale, axis=0, norm="ortho")


def timed(function, inputs):
    """A contender that gives the seconds of a call, over these inputs."""

    def run():
        began = time.perf_counter()
        for each in inputs:
            function(each)
        return (time.perf_counter() - began) / len(inputs)

    return run


def compare(what, ours, theirs):
    own, others = interleaved([ours, theirs], ROUNDS)
    ratios = [other / seconds for seconds, other in zip(own, others, strict=True)]
    detail = f"{min(own) * 1e3:.3f} ms against {min(others) * 1e3:.3f}"
    report_ratio(what, ratios, "times upstream's speed", detail, at_least=1)


def main():
    walks = np.random.default_rng(0).normal(0, 0.04, (8 * BATCH, STEPS, WIDTH)).cumsum(axis=1)
    chunks = np.tanh(walks + np.random.default_rng(1).normal(0, 0.5, (len(walks), 1, WIDTH))).astype(np.float32)
    began = time.perf_counter()
    dataset = refold.from_episodes([{"action": chunks}], fps=50)
    recipe = refold.Recipe.from_dict([{"fast_tokens": {"keys": ["action"]}}]).fit(dataset)
    report(f"fit to {len(chunks):,} chunks", time.perf_counter() - began, "s")

    definition = recipe.plan(dataset.schema).listed[-1].transform.definition
    coder, upstream = fast.FastCoder(definition), Upstream(definition)

    def encode(chunks):
        return coder.encode(chunks)[0]

    ours, theirs = ([row.tolist() for row in each(np.float64(chunks))] for each in (encode, upstream.encode))
    assert ours == [[upstream.ids[id] for id in row] for row in theirs]
    np.testing.assert_allclose(coder.decode(ours[0], STEPS, WIDTH), upstream.decode(theirs[0]), atol=1e-9)

    for what, inputs in (("one chunk", chunks[:, None]), (f"{BATCH} chunks", chunks.reshape(-1, BATCH, STEPS, WIDTH))):
        compare(f"encode {what}", timed(encode, inputs), timed(upstream.encode, inputs))
    compare(
        "decode one chunk", timed(lambda ids: coder.decode(ids, STEPS, WIDTH), ours), timed(upstream.decode, theirs)
    )

    samples = [{"action": chunk} for chunk in chunks[:BATCH]]
    outputs, trace = recipe.apply(samples[0])
    whole = [timed(recipe.apply_batch, [samples] * 4), timed(lambda row: recipe.invert(row, trace), [outputs] * 200)]
    batches, inversions = interleaved(whole, ROUNDS)
    report(f"`apply_batch` of {BATCH}", min(batches) / BATCH * 1e3, "ms a chunk")
    report("`invert`", min(inversions) * 1e3, "ms")
