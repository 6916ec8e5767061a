"""The loader on `desk` beside lerobot, with the picture cache and without. It needs REFOLD_SAMPLES.

A sample is two cameras at 224x224, the state and 50 actions, in batches of 32.
"""

import os

from benchmarks.bench_scale import samples
from benchmarks.contenders import (
    FIFTY_ACTIONS,
    RESIZE,
    compare_with_lerobot,
    lerobot_commands,
    refold_command,
    warmed_up,
)
from benchmarks.harness import fresh, interleaved, report_ratio, run_process, warm
from benchmarks.workloads import LEROBOT, lance_copy, lerobot_workload

BATCH_SIZE = 32
PLAIN = [{"select": ["observation.images.*", "observation.state", "action"]}, FIFTY_ACTIONS, RESIZE]
AUGMENTED = [
    *PLAIN,
    {"random_resized_crop": {"scale": [0.9, 0.9], "interpolation": "bilinear"}},
    {"color_jitter": {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.05}},
]


def ours(steps, cache_folder, **options):
    return refold_command(lerobot_workload("desk"), steps, cache_folder, batch_size=BATCH_SIZE, **options)


def while_decoding(peers, cache):
    """It leaves the cache filled."""

    def first_epoch():
        """A whole process, so its start counts too, and lerobot's does not."""
        run = run_process(*ours(PLAIN, fresh(cache.name), cache=True), "epochs", 1)
        return LEROBOT["desk"].episodes * LEROBOT["desk"].length / run.seconds

    unused = fresh("loader-uncached")
    with warmed_up(*([*ours(PLAIN, unused, shuffle=shuffle), "turns"] for shuffle in (True, "block"))) as uncached:
        first, default, lance, full, block = interleaved([first_epoch, *peers, *uncached])
    compare_with_lerobot("desk, the first epoch with the cache", first, default, lance, at_least=1.6)
    compare_with_lerobot("desk, no cache, full shuffle", full, default, lance)
    compare_with_lerobot("desk, no cache, block shuffle", block, default, lance)


def later_epochs(what, steps, peers, cache, at_least):
    with warmed_up([*ours(steps, cache, cache=True), "turns"]) as cached:
        compare_with_lerobot(what, *interleaved([*cached, *peers]), at_least=at_least)


def under_the_gil(cache):
    """On one worker, where little waits for the GIL."""
    command = [*ours(AUGMENTED, cache, cache=True, workers=1), "a_while"]
    holding, running = interleaved(
        [
            lambda: samples(*command, flags=["--gil"], aside=["make_loader"]),
            lambda: samples(*command, aside=["make_loader"]),
        ]
    )
    if not all(holding):
        raise RuntimeError(f"py-spy took no sample of {command}.")
    shares = [100 * part / whole for part, whole in zip(holding, running, strict=True)]
    report_ratio("desk, cached and augmented, time under the GIL", shares, "%", at_most=15)


def main():
    if "REFOLD_SAMPLES" not in os.environ:
        print("Skipped: the footage comes from REFOLD_SAMPLES.")
        return
    desk, cache, theirs = lerobot_workload("desk"), fresh("loader"), fresh("loader-peers")
    warm(desk)
    warm(lance_copy(desk))
    with warmed_up(*lerobot_commands(desk, BATCH_SIZE, theirs)) as peers:
        while_decoding(peers, cache)
        later_epochs("desk, later epochs with the cache", PLAIN, peers, cache, at_least=30)
    with warmed_up(*lerobot_commands(desk, BATCH_SIZE, theirs, "augmented")) as peers:
        later_epochs("desk, later epochs with the cache, augmented", AUGMENTED, peers, cache, at_least=15)
    under_the_gil(cache)
    fresh(cache.name)
