"""`refold check` beside a rewrite of the same data, as whole processes with two workers, and its memory."""

from benchmarks.harness import REFOLD, fresh, median_runs, report, run_process, warm
from benchmarks.rewrites import RESIZE, mod
from benchmarks.workloads import repeated, workload


def check(source, *flags):
    return run_process(REFOLD, "check", source, "--workers=2", *flags)


def main(rounds=3):
    source = workload("jpeg_two_cameras")
    warm(source)
    ours, rewrite = median_runs([lambda: check(source), lambda: mod(source, RESIZE)], rounds)
    detail = f"{ours.seconds:.1f} s against {rewrite.seconds:.1f} s"
    report("check, time against resizing", ours.seconds / rewrite.seconds, "x", detail, at_most=0.333)
    large = check(repeated(source, 10, fresh("tenfold")))
    detail = f"{large.megabytes:.0f} MB against {ours.megabytes:.0f} MB"
    report("check, memory for 10 times the episodes", large.megabytes / ours.megabytes, "x", detail, at_most=1.2)
    page = fresh("report.html")
    with_page = check(source, "--html", page)
    report(
        "check, size of the report", page.stat().st_size / 1e6, "MB", f"{with_page.seconds:.1f} s in all", at_most=10
    )
    fresh("tenfold")
    fresh()
