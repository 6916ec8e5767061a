"""The viewer in headless Chromium, which shares the two cores with it. It needs REFOLD_SAMPLES."""

import json
import statistics
import sys
import time

import av
import numpy as np

from benchmarks import build_lerobot
from benchmarks.harness import REFOLD, fresh, interleaved, report, report_ratio, run_process, warm
from benchmarks.rewrites import PEERS
from benchmarks.workloads import lerobot_workload
from scripts.environments import ROOT, run_offline

JUMPS = np.random.default_rng(0).permutation(240)[:40].tolist()


def in_browser(job, source, *arguments):
    (folder := fresh()).mkdir()
    said = run_offline(
        sys.executable, PEERS / "browse.py", job, source, folder, *arguments, env={"PYTHONPATH": str(ROOT)}
    )
    return json.loads(said)


def made_up(layout):
    build_lerobot.build(source := fresh("source"), layout, [])
    return source


def decoding_milliseconds(desk):
    """PyAV seeks to a frame of both cameras, and makes it RGB."""
    files, seconds = [av.open(str(next(camera.rglob("file-000.mp4")))) for camera in (desk / "videos").iterdir()], []
    for number in JUMPS:
        began = time.perf_counter()
        for file in files:
            stream = file.streams.video[0]
            file.seek(wanted := round(number / 30 / stream.time_base), stream=stream)
            next(frame for frame in file.decode(stream) if frame.pts >= wanted).to_ndarray(format="rgb24")
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)


def main():
    numbers, desk = lerobot_workload("numbers"), lerobot_workload("desk")
    warm(numbers)
    warm(desk)
    ours, inspect = interleaved(
        [lambda: in_browser("start", numbers), lambda: run_process(REFOLD, "inspect", numbers).seconds], 5
    )
    detail = f"{np.median(ours):.2f} s against {np.median(inspect):.2f} s"
    report_ratio(
        "numbers, from the command to the list", np.divide(ours, inspect), "times `inspect`", detail, at_most=2
    )

    many = in_browser("many", made_up(build_lerobot.Layout(100_000, 10, episodes_per_file=10_000)))
    report(
        "100,000 episodes, scrolling",
        many["rate"],
        "frames a second",
        f"listed after {many['start']:.1f} s",
        at_least=30,
    )
    report("100,000 episodes, the slowest sort or search", many["slowest"], "ms")

    played = in_browser("play", desk)
    report(
        "desk, playing two cameras", played["rate"], "frames a second", f"{played['shown']} of 239 shown", at_least=29.5
    )
    jumps, bare = interleaved(
        [lambda: in_browser("jump", desk, json.dumps(JUMPS)), lambda: decoding_milliseconds(desk)]
    )
    detail = f"{np.median(jumps):.1f} ms against {np.median(bare):.1f} ms"
    report_ratio("desk, a jump to a frame", np.divide(jumps, bare), "times its decoding", detail, at_most=3)

    long = in_browser("long", made_up(build_lerobot.Layout(2, 20_000)))
    report(
        "an episode of 20,000 frames, the longest stall",
        long["stall"],
        "ms",
        f"plotted after {long['seconds']:.2f} s",
        at_most=200,
    )
