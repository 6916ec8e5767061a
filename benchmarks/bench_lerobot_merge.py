"""Merging LeRobot datasets that have many tasks. The time must grow in step with their number."""

import json

import numpy as np

import refold
from benchmarks.harness import REFOLD, fresh, interleaved, report_ratio, run_process

TASKS = 5000


def with_tasks(name, count):
    """As GR00T's datasets are: a column that numbers the tasks. There is an episode for every twenty of them."""
    folder, key = fresh(name), "annotation.human.task"
    rows = {"action": np.zeros((20, 2), np.float32), key: np.arange(20)}
    episodes = [
        {**rows, key: rows[key] + start, "task": [f"{name} {start + n}" for n in range(20)]}
        for start in range(0, count, 20)
    ]
    refold.rewrite(refold.from_episodes(episodes, fps=10), folder, to="lerobot-v2.1")
    (folder / "meta/modality.json").write_text(json.dumps({"annotation": {"human.task": {}}}))
    (folder / "refold.json").unlink()
    return folder


def main():
    def merging(count):
        first, second = (with_tasks(f"{name}{count}", count) for name in "ab")
        return lambda: run_process(REFOLD, "run", first, second, fresh(), "--workers=2")

    few, many = interleaved([merging(TASKS), merging(10 * TASKS)])
    ratios = [slow.seconds / quick.seconds for quick, slow in zip(few, many, strict=True)]
    report_ratio(f"merging twice {10 * TASKS:,} tasks", ratios, "times the time of a tenth", at_most=10)
