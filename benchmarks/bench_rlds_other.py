"""Start-up, filtering RLDS beside `cp -r`, and the memory that a rewrite of much or long data takes."""

import json

import refold
from benchmarks.bench_rlds_resize import CAMERAS
from benchmarks.harness import REFOLD, fresh, interleaved, median_runs, report, run_process, warm
from benchmarks.rewrites import RESIZE, mod, report_times
from benchmarks.workloads import repeated, workload
from refold.formats.rlds.example import BYTES, make_feature, serialize_example
from refold.formats.rlds.tfrecord import write_record


def filter_success():
    source = workload("jpeg_two_cameras")
    warm(source)
    contenders = [lambda: run_process("cp", "-r", source, fresh()), lambda: mod(source, "filter_success")]
    copy, ours = interleaved(contenders)
    report_times("filter_success", ours, copy, "times cp -r", at_most=2)


def one_episode(frames):
    """A dataset of a single episode of the workload's two cameras, and the size of its record."""
    source, folder = workload("jpeg_two_cameras"), fresh("long") / "long" / "1.0.0"
    refold.rewrite(refold.open(source, "train[:1]"), folder, refold.Recipe.from_dict([{"select": CAMERAS}]))
    columns = refold.open(source)[0].columns
    lists = {f"steps/{key}": make_feature(BYTES, (columns[key].blobs * frames)[:frames]) for key in CAMERAS}
    with next(folder.glob("*.tfrecord-*")).open("wb") as file:
        size = write_record(file, serialize_example(lists))
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["numBytes"] = str(size)
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder, size / 1e6


def main():
    (start,) = median_runs([lambda: run_process(REFOLD, "--help")], rounds=9)
    report("refold --help", start.seconds, "s", at_most=0.3)
    filter_success()

    usual = mod(workload("jpeg_two_cameras"), RESIZE)
    tenfold = mod(repeated(workload("jpeg_two_cameras"), 10, fresh("tenfold") / "tenfold" / "1.0.0"), RESIZE)
    detail = f"{tenfold.seconds / usual.seconds:.1f} times the time"
    report("ten times the episodes, peak memory", tenfold.megabytes, "MB", detail, at_most=300)

    short = mod(one_episode(10)[0], RESIZE)
    folder, record = one_episode(5000)
    long = mod(folder, RESIZE)
    added = long.megabytes - short.megabytes
    detail = f"{added:.0f} MB for a record of {record:.0f} MB, in {long.seconds:.1f} s"
    report("one episode of 5,000 frames, added memory", added / record, "times its record", detail, at_most=3)
