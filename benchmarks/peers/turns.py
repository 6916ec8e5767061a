"""The side of `benchmarks.contenders` that runs in a loader's own process, in any of the environments."""

import os
import signal
import time
from itertools import islice

# Shorten it to try a benchmark out.
SECONDS = float(os.environ.get("REFOLD_BENCH_SECONDS", 4))
FIGURE = "figure: "


def _answer_and_pause(figure):
    """The workers stop too, so they neither take the cores from a rival nor read ahead for the next turn."""
    print(f"\n{FIGURE}{figure}", flush=True)
    os.killpg(0, signal.SIGSTOP)


def take_turns(batch_sizes, burst=1):
    """Answer at the first batch, and then with the samples a second of each turn.

    `batch_sizes` is an endless generator that has not started its workers yet. Batches arrive `burst` at a time, so
    the clock covers whole bursts. It starts once all that may have been made beforehand has been thrown away.
    """

    def take(seconds):
        began, count = time.perf_counter(), 0
        while not count or time.perf_counter() - began < seconds:
            count += sum(islice(batch_sizes, burst))
        return count / (time.perf_counter() - began)

    os.setpgrp()
    _answer_and_pause(next(batch_sizes))
    while True:
        take(SECONDS / 8)
        _answer_and_pause(take(SECONDS))
