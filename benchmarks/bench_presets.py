"""Processor time for one training sample of each preset, beside a sample that is only resized.

The source is the AV1 sample under REFOLD_SAMPLES, fully shuffled and without a cache of pictures. The plain sample
is 224x224, bilinear. Where a policy's tokenizer is gated, GPT-2's stands in.
"""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np

import refold
from benchmarks.harness import interleaved, report_ratio

PRESETS = {
    "gr00t": (None, 1.5),
    "openvla": ("openai-community/gpt2", 1.5),
    "pi0": ("openai-community/gpt2", 1.5),
    "octo": ("google-t5/t5-base", 2.5),
    "smolvla": ("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", None),
}
BATCH_SIZE, ROUNDS = 32, 5


def milliseconds_per_sample(loader):
    """Over a whole epoch, so that nothing which was prefetched goes uncounted."""
    began = time.process_time()
    count = sum(len(batch["action"]) for batch in loader)
    return (time.process_time() - began) / count * 1000


def main():
    if "REFOLD_SAMPLES" not in os.environ:
        print("Skipped: it needs REFOLD_SAMPLES.")
        return
    dataset = refold.open(Path(os.environ["REFOLD_SAMPLES"]) / "data/lerobot/g1_av1_v30")
    recipes = [refold.Recipe.from_dict([{"resize": {"size": 224, "interpolation": "bilinear"}}])]
    recipes += [refold.Recipe.load(name, tokenizer=tokenizer).fit(dataset) for name, (tokenizer, _) in PRESETS.items()]
    loaders = [refold.Loader(dataset, recipe, BATCH_SIZE, workers=2) for recipe in recipes]
    contenders = [partial(milliseconds_per_sample, loader) for loader in loaders]
    interleaved(contenders, rounds=1)  # To warm up.
    plain, *presets = interleaved(contenders, ROUNDS)
    for (name, (_, target)), own in zip(PRESETS.items(), presets, strict=True):
        detail = f"{np.median(own):.2f} ms against {np.median(plain):.2f} ms"
        report_ratio(f"a sample of {name}", np.divide(own, plain), "times one only resized", detail, at_most=target)
