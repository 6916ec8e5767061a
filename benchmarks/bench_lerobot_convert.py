"""Converting RLDS to LeRobot, beside TFDS feeding lerobot's writers. Our start-up is timed, and theirs is not."""

from functools import partial

from benchmarks.harness import Run, fresh, interleaved, warm
from benchmarks.rewrites import PEERS, report_memory, report_times, run
from benchmarks.workloads import workload
from scripts.environments import lerobot_environment, run_offline, tfds_python

EPISODES = 10
FLAGS = ["--to", "lerobot", "--fps", 10]
TARGETS = {"default": 3, "streaming": 1.7}


def lerobot(source, mode):
    command = [lerobot_environment() / "bin/python", PEERS / "lerobot_convert.py", mode, fresh(), EPISODES]
    feed = [tfds_python("4.9.2"), PEERS / "tfds_feed.py", source, EPISODES]
    return Run(float(run_offline(*command, *feed, env={"HF_HOME": str(fresh("home"))}).split()[-1]), 0)


def main():
    source = workload("jpeg_two_cameras")
    warm(source)
    convert = partial(run, source, *FLAGS, "--split", f"train[:{EPISODES}]")
    ours, *peers = interleaved([convert, *(partial(lerobot, source, mode) for mode in TARGETS)])
    for (mode, at_least), peer in zip(TARGETS.items(), peers, strict=True):
        what = f"{EPISODES} episodes of jpeg_two_cameras"
        report_times(what, ours, peer, f"times lerobot's {mode} writer", at_least, as_speed=True)
    report_memory("converting", ours, run(source, *FLAGS))
