"""Rewriting RLDS, as whole processes with two workers, beside tf.data on TensorFlow 2.13 and beside `cp -r`."""

import json
from pathlib import Path

import refold
from benchmarks.harness import REFOLD, fresh, median_runs, report, run_process, warm
from benchmarks.workloads import repeated, workload
from refold.formats.rlds.example import BYTES, make_feature, serialize_example
from refold.formats.rlds.tfrecord import write_record
from scripts.environments import OFFLINE, tfds_python

PEER = Path(__file__).with_name("peers") / "tfdata_resize.py"
RESIZE = "resize_and_jpeg_encode"


def mod(source, mods):
    flags = {"dataset": source.parent.name, "data_dir": source.parents[1], "target_dir": fresh(), "mods": mods}
    return run_process(REFOLD, "mod", *(f"--{name}={value}" for name, value in flags.items()), "--n_workers=2")


def resize(name, at_least=None):
    source = workload(name)
    warm(source)
    peer = run_process(OFFLINE, tfds_python("4.9.2"), PEER, source, fresh())
    ours = mod(source, RESIZE)
    detail = f"{ours.seconds:.1f} s against {peer.seconds:.1f} s"
    report(f"{name}, resize", peer.seconds / ours.seconds, "times tf.data", detail, at_least=at_least)
    report(f"{name}, peak memory", ours.megabytes, "MB", f"tf.data: {peer.megabytes:.0f} MB", at_most=300)
    return ours


def filter_success():
    source = workload("jpeg_two_cameras")
    warm(source)
    contenders = [lambda: run_process("cp", "-r", source, fresh()), lambda: mod(source, "filter_success")]
    copy, ours = median_runs(contenders, rounds=7)
    detail = f"{ours.seconds:.2f} s against {copy.seconds:.2f} s"
    report("filter_success", ours.seconds / copy.seconds, "times cp -r", detail, at_most=2)


def one_episode(frames):
    """A dataset of a single episode of the workload's two cameras, and the size of its record."""
    source, folder = workload("jpeg_two_cameras"), fresh("long") / "long" / "1.0.0"
    keys = ["observation/image", "observation/wrist_image"]
    refold.rewrite(refold.open(source, "train[:1]"), folder, refold.Recipe.from_dict([{"select": keys}]))
    columns = refold.open(source)[0].columns
    lists = {f"steps/{key}": make_feature(BYTES, (columns[key].blobs * frames)[:frames]) for key in keys}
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
    usual = resize("jpeg_two_cameras", at_least=3)
    resize("png_with_depth")

    tenfold = mod(repeated(workload("jpeg_two_cameras"), 10, fresh("tenfold") / "tenfold" / "1.0.0"), RESIZE)
    detail = f"{tenfold.seconds / usual.seconds:.1f} times the time"
    report("ten times the episodes, peak memory", tenfold.megabytes, "MB", detail, at_most=300)

    short = mod(one_episode(10)[0], RESIZE)
    folder, record = one_episode(5000)
    long = mod(folder, RESIZE)
    added = long.megabytes - short.megabytes
    detail = f"{added:.0f} MB for a record of {record:.0f} MB, in {long.seconds:.1f} s"
    report("one episode of 5,000 frames, added memory", added / record, "times its record", detail, at_most=3)
