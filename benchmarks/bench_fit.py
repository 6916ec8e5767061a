"""`refold fit` on 14 dimensions: its memory, and how its time grows, beside numpy with every frame in memory."""

import json
import sys

import numpy as np

import refold
from benchmarks.harness import REFOLD, fresh, median_runs, report, run_process, warm
from refold.testing import make_dataset

EPISODE_FRAMES = 500
DIMENSIONS = 14
STEP = "normalize: {keys: [action], method: quantile}"
# The usual script. It reads through refold, so that both pay the same for the format.
IN_MEMORY = """
import json, sys, numpy as np, refold
frames = np.concatenate([episode["action"] for episode in refold.open(sys.argv[1])])
q01, q99 = np.quantile(frames, [0.01, 0.99], axis=0)
found = {"mean": frames.mean(0, float), "std": frames.std(0, float), "min": frames.min(0), "max": frames.max(0)}
json.dump({name: v.tolist() for name, v in {**found, "q01": q01, "q99": q99}.items()}, open(sys.argv[2], "w"))
"""


class Episodes:
    """Made when asked for. Each has a range of its own, and a gripper that is 0 or 1."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        actions = rng.normal(size=DIMENSIONS) + rng.normal(size=(EPISODE_FRAMES, DIMENSIONS)).cumsum(0) / 50
        actions[:, -1] = actions[:, -1] > 0
        return {"action": actions}


def measure(frames, rounds):
    source, ours, theirs = fresh("fit-source"), fresh("fitted.json"), fresh("numpy.json")
    dataset = make_dataset([refold.Field("action", shape=(DIMENSIONS,))], Episodes(frames // EPISODE_FRAMES))
    refold.rewrite(dataset, source, to="rlds")
    warm(source)
    contenders = [
        lambda: run_process(REFOLD, "fit", source, "-t", STEP, "--out", ours),
        lambda: run_process(sys.executable, "-c", IN_MEMORY, source, theirs),
    ]
    runs = median_runs(contenders, rounds)
    found = refold.Recipe.load(ours).statistics()["action"]
    for name, expected in json.loads(theirs.read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-6, atol=1e-9)
    fresh("fit-source")
    return runs


def main(rounds=3):
    (small, _), (large, peer) = measure(1_000_000, rounds), measure(10_000_000, rounds)
    detail = f"{small.megabytes:.0f} MB for 1 million; numpy in memory {peer.megabytes:.0f} MB"
    report("fit, 10 million frames, peak memory", large.megabytes, "MB", detail, at_most=500)
    detail = f"{large.seconds:.1f} s against {small.seconds:.1f} s"
    report("fit, time for 10 times the frames", large.seconds / small.seconds, "x", detail, at_most=11)
    detail = f"{peer.seconds:.1f} s for numpy, which measures no round trip"
    report("fit, time against numpy in memory", large.seconds / peer.seconds, "x", detail)
