"""What the benchmarks share: timing whole processes, and printing each figure beside its target."""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from scripts.environments import CACHE, ROOT

REFOLD = Path(sys.executable).with_name("refold")
SCRATCH = CACHE / "scratch"
misses = []


class Run(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory."""


@functools.cache
def _compile():
    # An installed package has its bytecode. A checkout may not.
    subprocess.run([sys.executable, "-m", "compileall", "-q", ROOT / "src"], check=True)


# A child's peak memory starts at its parent's, so the command is started by a process that has none to speak of.
_MEASURE = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - began} {usage.ru_maxrss * 1024 / 1e6}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def run_process(*command, env=None):
    _compile()
    with tempfile.NamedTemporaryFile("r") as figures:
        measured = [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, command)]
        done = subprocess.run(measured, env={**os.environ, **(env or {})}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
        return Run(*map(float, figures.read().split()))


def fresh(name="out"):
    """A path with nothing at it, and no earlier output still on its way to the disk."""
    shutil.rmtree(SCRATCH / name, ignore_errors=True)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    os.sync()
    return SCRATCH / name


def warm(folder):
    """Read every file, so that no contender pays for the disk."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass


def interleaved(contenders, rounds=3):
    """Run each in turn, `rounds` times over, and give each one's results."""
    runs = [[contender() for contender in contenders] for _ in range(rounds)]
    return [list(own) for own in zip(*runs, strict=True)]


def median_runs(contenders, rounds):
    """Run each in turn, `rounds` times over, and give each one's middle run."""
    return [sorted(own)[rounds // 2] for own in interleaved(contenders, rounds)]


def best_seconds(functions, rounds=7, calls=1):
    """Time calls in this process, taking turns, and give each function's best seconds per call."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for position, function in enumerate(functions):
            began = time.perf_counter()
            for _ in range(calls):
                function()
            best[position] = min(best[position], (time.perf_counter() - began) / calls)
    return best


def report(what, value, unit, detail="", at_least=None, at_most=None):
    target = ""
    if at_least is not None or at_most is not None:
        met = value >= at_least if at_most is None else value <= at_most
        bar = f"at least {at_least}" if at_most is None else f"at most {at_most}"
        target = f"  [{bar}: {'met' if met else 'MISSED'}]"
        misses.extend([] if met else [what])
    print(f"{what}: {value:,.2f} {unit}{f' ({detail})' if detail else ''}{target}", flush=True)


def report_ratio(what, ratios, unit, detail="", at_least=None, at_most=None):
    """The median of the rounds' ratios, with their range."""
    spread = f"{min(ratios):,.2f} to {max(ratios):,.2f}"
    report(what, statistics.median(ratios), unit, f"{spread}; {detail}" if detail else spread, at_least, at_most)
