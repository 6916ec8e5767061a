"""One `apply` and `invert` of each preset with one 480x640 camera, beside the same written by hand.

Both sides run on one thread. Where a policy's tokenizer is gated, both use GPT-2's.
"""

import time
from functools import partial

import numpy as np
import tokenizers

import refold
from benchmarks.harness import interleaved, report_ratio
from benchmarks.peers import presets_by_hand
from refold import Field
from refold.testing import make_dataset

TOKENIZERS = {
    "gr00t": None,
    "openvla": "openai-community/gpt2",
    "pi0": "openai-community/gpt2",
    "octo": "google-t5/t5-base",
    "smolvla": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
}
WIDTH, CALLS, ROUNDS = 14, 200, 7


def prediction(name):
    rng = np.random.default_rng(0)
    if name == "openvla":
        return rng.integers(31745, 32000, WIDTH)
    return rng.normal(size={"gr00t": (16, 132), "octo": (4, WIDTH)}.get(name, (50, 32))).astype(np.float32)


def with_refold(name, recipe):
    apply = recipe.stream().apply if name == "octo" else recipe.apply

    def serve(picture, state, task, predicted):
        inputs, trace = apply({"camera": picture, "observation.state": state, "task": task})
        return inputs, recipe.invert({"action": predicted}, trace)["action"]

    return serve


def by_hand(name, recipe):
    tokenizer = TOKENIZERS[name] and tokenizers.Tokenizer.from_pretrained(TOKENIZERS[name])
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return getattr(presets_by_hand, name)(recipe.statistics(), tokenizer)


def assert_same(answer, expected):
    """Pictures to the manual's 2 of 255, other numbers to 1e-5."""
    (ours, our_commands), (theirs, their_commands) = answer, expected
    assert ours.keys() == theirs.keys(), (ours.keys(), theirs.keys())
    for key, value in ours.items():
        if isinstance(value, str):
            assert value == theirs[key]
        else:
            assert value.shape == theirs[key].shape, key
            tolerance = 1e-5 if value.ndim < 3 else 2 if value.dtype == np.uint8 else 2 / 127.5
            np.testing.assert_allclose(value.astype(float), theirs[key], atol=tolerance, err_msg=key)
    np.testing.assert_allclose(our_commands, their_commands, atol=1e-5)


def median_milliseconds(serve, calls):
    seconds = []
    for number in range(CALLS):
        began = time.perf_counter()
        serve(*calls[number % len(calls)])
        seconds.append(time.perf_counter() - began)
    return np.median(seconds) * 1000


def main():
    fields = [Field(key, shape=(WIDTH,)) for key in ("observation.state", "action")]
    dataset = make_dataset([Field("camera", "image", "uint8", (480, 640, 3)), *fields, Field("task", "text", "string")])
    frames = [episode.frame(t) for episode in dataset for t in range(len(episode))]
    for name, tokenizer in TOKENIZERS.items():
        recipe = refold.Recipe.load(name, tokenizer=tokenizer).fit(dataset)
        calls = [(frame["camera"], frame["observation.state"], frame["task"], prediction(name)) for frame in frames]
        contenders = [with_refold(name, recipe), by_hand(name, recipe)]
        for call in calls:
            assert_same(*(serve(*call) for serve in contenders))
        ours, theirs = interleaved([partial(median_milliseconds, serve, calls) for serve in contenders], ROUNDS)
        detail = f"{np.median(ours):.2f} ms against {np.median(theirs):.2f} ms"
        ratios = np.divide(ours, theirs)
        report_ratio(f"{name} apply and invert", ratios, "times the hand-written version's time", detail, at_most=1.2)
