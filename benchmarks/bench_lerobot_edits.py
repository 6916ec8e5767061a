"""Filtering 1 GB of LeRobot and changing its version, beside `cp -r`. It needs REFOLD_SAMPLES."""

import refold
from benchmarks.harness import REFOLD, fresh, interleaved, run_process, warm
from benchmarks.rewrites import av1_sample, report_memory, report_times, run

COPIES_IN_A_GIGABYTE = 146


def main():
    every_other = ["-t", f"filter: {{episodes: {list(range(0, 3 * COPIES_IN_A_GIGABYTE, 2))}}}"]
    merged = fresh("merged")
    refold.rewrite([refold.open(av1_sample())] * COPIES_IN_A_GIGABYTE, merged, to="lerobot-v2.1")
    for version, other in (("lerobot-v2.1", "lerobot"), ("lerobot", "lerobot-v2.1")):
        source = fresh("gigabyte")
        refold.rewrite(merged, source, to=version)
        warm(source)
        contenders = [
            lambda source=source: run_process("cp", "-r", source, fresh()),
            lambda source=source: run(source, *every_other),
            lambda source=source, other=other: run(source, "--to", other),
        ]
        peer, filtered, changed = interleaved(contenders)
        report_times(f"filtering 1 GB of {version}", filtered, peer, "times cp -r", at_most=3)
        report_times(f"1 GB of {version} to {other}", changed, peer, "times cp -r", at_most=3)
    fresh(merged.name)
    tenfold = run_process(REFOLD, "run", *[source] * 10, fresh(), "--workers=2", "--to", other)
    report_memory("changing the version", changed, tenfold)
