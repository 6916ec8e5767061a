"""Loaders that take turns: each lives in a process of its own, which is paused while the others run."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.harness import report_ratio
from benchmarks.peers.turns import FIGURE
from benchmarks.workloads import lance_copy
from scripts.environments import OFFLINE, lance_python, lerobot_python, tfds_python

PEERS = Path(__file__).with_name("peers")
FIFTY_ACTIONS = {"window": {"keys": "action", "future": 50}}
RESIZE = {"resize": {"size": 224, "interpolation": "bilinear"}}


def refold_command(source, steps, cache_folder, **options):
    """Add one of refold_load.py's jobs to it. All that the loader keeps goes to `cache_folder`."""
    settings = {"source": source, "steps": steps, "cache_folder": cache_folder, "workers": 2, **options}
    return [sys.executable, PEERS / "refold_load.py", json.dumps(settings, default=str)]


def lerobot_commands(source, batch_size, cache_folder, transform="plain"):
    """The default back end, and Lance on its converted copy."""
    back_ends = [(*lerobot_python("0.7.1"), source), (*lance_python(), lance_copy(source))]
    commands = []
    for python, variables, root in back_ends:
        assignments = [f"{name}={value}" for name, value in {**variables, "HF_HOME": cache_folder}.items()]
        commands.append(["env", *assignments, python, PEERS / "lerobot_load.py", root, batch_size, transform])
    return commands


def tfdata_command(source, batch_size, mode):
    return [tfds_python("4.9.2"), PEERS / "tfdata_load.py", source, batch_size, mode]


class Contender:
    """A command that calls `turns.take_turns`, offline. Calling this gives the samples a second of one turn."""

    def __init__(self, command, log):
        self._log = log
        self._process = subprocess.Popen(
            [OFFLINE, *map(str, command)], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
        )

    def __call__(self):
        os.killpg(self._process.pid, signal.SIGCONT)
        return self.answer()

    def answer(self):
        for line in self._process.stdout:
            if line.startswith(FIGURE):
                os.waitpid(self._process.pid, os.WUNTRACED)
                return float(line.removeprefix(FIGURE))
        self._log.seek(0)
        raise RuntimeError(f"{self._process.args} failed:\n{self._log.read()[-3000:]}")

    def close(self):
        self._process.terminate()
        with suppress(ProcessLookupError):  # It has no group until it is ready to start its workers.
            os.killpg(self._process.pid, signal.SIGTERM)
            os.killpg(self._process.pid, signal.SIGCONT)
        self._process.communicate()


@contextmanager
def started(*commands):
    """Their contenders, once each has given its first batch."""
    with ExitStack() as stack:
        contenders = []
        for command in commands:
            contenders.append(Contender(command, stack.enter_context(tempfile.TemporaryFile("w+"))))
            stack.callback(contenders[-1].close)
        for contender in contenders:
            contender.answer()
        yield contenders


@contextmanager
def warmed_up(*commands):
    """The same after a turn that does not count, in which workers finish starting and open their files."""
    with started(*commands) as contenders:
        for contender in contenders:
            contender()
        yield contenders


def seconds_to_first_batch(command):
    began = time.perf_counter()
    with started(command):
        return time.perf_counter() - began


def spread(values, digits=0):
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} [{low} to {high}]"


def compare(what, rates, unit, peers, at_least=None):
    """Against the peer that was fastest in each round. `peers` has each one's rates by its name."""
    ratios = [ours / max(theirs) for ours, *theirs in zip(rates, *peers.values(), strict=True)]
    each = ", ".join(f"{name} {spread(own)}" for name, own in {"refold": rates, **peers}.items())
    report_ratio(what, ratios, unit, f"samples a second: {each}", at_least=at_least)


def compare_with_lerobot(what, rates, default, lance, at_least=None):
    compare(what, rates, "times lerobot's faster back end", {"default": default, "Lance": lance}, at_least)
