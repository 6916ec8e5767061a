"""The loader without cameras: its rate beside lerobot's and at other shapes of data, its first batch, and its memory.

A sample is the state and 50 actions, fully shuffled, in batches of 256.
"""

import re
import select
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.contenders import (
    FIFTY_ACTIONS,
    compare,
    compare_with_lerobot,
    lerobot_commands,
    refold_command,
    seconds_to_first_batch,
    spread,
    warmed_up,
)
from benchmarks.harness import fresh, interleaved, report, report_ratio, warm
from benchmarks.workloads import lance_copy, lerobot_workload

BATCH_SIZE = 256
STEPS = [{"select": ["observation.state", "action"]}, FIFTY_ACTIONS]
VARIANTS = ["numbers_small", "numbers_recorded", "numbers_short_episodes", "numbers_200_fields"]


def ours(name, cache):
    return refold_command(lerobot_workload(name), STEPS, cache, batch_size=BATCH_SIZE)


def rates():
    cache = fresh("loader")
    commands = [[*ours(name, cache), "turns"] for name in ("numbers", *VARIANTS)]
    with warmed_up(*lerobot_commands(lerobot_workload("numbers"), BATCH_SIZE, cache), *commands) as contenders:
        default, lance, numbers, *variants = interleaved(contenders)
    compare_with_lerobot("numbers", numbers, default, lance, at_least=10)
    for name, own in zip(VARIANTS, variants, strict=True):
        compare(name, own, "times the rate on numbers", {"on numbers": numbers}, at_least=0.75)


def first_batch():
    """From the start of the process, with nothing in refold's cache or Hugging Face's. Lance's conversion is free."""
    cache = fresh("loader")

    def from_cold(command):
        fresh(cache.name)
        return seconds_to_first_batch(command)

    commands = [[*ours("numbers", cache), "turns"], *lerobot_commands(lerobot_workload("numbers"), BATCH_SIZE, cache)]
    own, default, lance = interleaved([partial(from_cold, command) for command in commands])
    ratios = [mine / min(theirs) for mine, *theirs in zip(own, default, lance, strict=True)]
    detail = f"seconds: refold {spread(own, 1)}, default {spread(default, 1)}, Lance {spread(lance, 1)}"
    report_ratio("numbers, first batch", ratios, "times as long as lerobot's faster back end", detail, at_most=1)


def anonymous_peaks(command):
    """The most megabytes outside the page cache before each line that the command prints, sampled every 5 ms."""
    peaks = [0]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        while True:
            if found := re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[-1] = max(peaks[-1], int(found[1]) * 1024 / 1e6)
            if select.select([process.stdout], [], [], 0.005)[0]:
                if not process.stdout.readline():
                    break
                peaks.append(0)
    if process.returncode:
        raise RuntimeError(f"{command} failed.")
    return peaks[:-1]


def memory(name="numbers_tenfold"):
    """One process from a cold cache, through three whole epochs."""
    start, *epochs = anonymous_peaks([*ours(name, fresh("loader")), "epochs", "3"])
    detail = f"{start:.0f} while starting, then {', '.join(f'{peak:.0f}' for peak in epochs)} by epoch"
    report(f"{name}, peak memory outside the page cache", max(start, *epochs), "MB", detail, at_most=400)
    report(f"{name}, that of the third epoch", epochs[-1] / epochs[0], "times the first's", at_most=1.1)


def main():
    warm(lerobot_workload("numbers"))
    warm(lance_copy(lerobot_workload("numbers")))
    rates()
    first_batch()
    memory()
    fresh("loader")
