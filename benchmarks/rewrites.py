"""What the benchmarks of rewriting share. Each rewrite is a whole process with two workers."""

import os
import statistics
import sys
from pathlib import Path

from benchmarks.harness import REFOLD, fresh, report, report_ratio, run_process

PEERS = Path(__file__).with_name("peers")
RESIZE = "resize_and_jpeg_encode"
MOST_MEGABYTES = 600


def av1_sample():
    """A recording at 480x640."""
    if not os.environ.get("REFOLD_SAMPLES"):
        sys.exit("Set REFOLD_SAMPLES to the folder that holds data/lerobot.")
    return Path(os.environ["REFOLD_SAMPLES"]).resolve() / "data/lerobot/g1_av1_v30"


def run(source, *flags):
    return run_process(REFOLD, "run", source, fresh(), "--workers=2", *flags)


def mod(source, mods):
    flags = {"dataset": source.parent.name, "data_dir": source.parents[1], "target_dir": fresh(), "mods": mods}
    return run_process(REFOLD, "mod", *(f"--{name}={value}" for name, value in flags.items()), "--n_workers=2")


def seconds_of(runs):
    return statistics.median(run.seconds for run in runs)


def megabytes_of(runs):
    return max(run.megabytes for run in runs)


def report_times(what, ours, peer, unit, at_least=None, at_most=None, *, as_speed=False):
    """Our time over the peer's in each round, or with `as_speed`, the peer's over ours."""
    pairs = zip(peer, ours, strict=True) if as_speed else zip(ours, peer, strict=True)
    detail = f"{seconds_of(ours):.2f} s against {seconds_of(peer):.2f} s"
    report_ratio(what, [a.seconds / b.seconds for a, b in pairs], unit, detail, at_least, at_most)


def report_memory(what, usual, tenfold):
    """`usual` is several runs, and `tenfold` is one."""
    report(f"{what}, peak memory", megabytes_of(usual), "MB", at_most=MOST_MEGABYTES)
    detail = f"{tenfold.seconds / seconds_of(usual):.1f} times the time"
    report(f"{what}, peak memory at ten times the size", tenfold.megabytes, "MB", detail, at_most=MOST_MEGABYTES)
