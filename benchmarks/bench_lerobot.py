"""Rewriting LeRobot, as whole processes with two workers, beside ffmpeg, `cp -r`, and TFDS feeding lerobot.

It needs REFOLD_SAMPLES, for the 480x640 AV1 recording.
"""

import os
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import refold
from benchmarks.harness import REFOLD, fresh, median_runs, report, run_process, warm
from benchmarks.workloads import workload
from scripts.environments import OFFLINE, lerobot_environment, run_offline, tfds_python

PEERS = Path(__file__).with_name("peers")
MOST_MEGABYTES = 600
CONVERTED_EPISODES = 10
COPIES_IN_A_GIGABYTE = 146


def run(source, *flags):
    return run_process(REFOLD, "run", source, fresh(), "--workers=2", *flags)


def report_memory(what, usual, tenfold):
    report(f"{what}, peak memory", usual.megabytes, "MB", at_most=MOST_MEGABYTES)
    detail = f"{tenfold.seconds / usual.seconds:.1f} times the time"
    report(f"{what}, peak memory at ten times the size", tenfold.megabytes, "MB", detail, at_most=MOST_MEGABYTES)


def resize(sample):
    (video,) = sample.rglob("*.mp4")
    encoder = ["-c:v", "libsvtav1", "-g", 2, "-crf", 30, "-preset", 12, "-pix_fmt", "yuv420p"]
    ffmpeg = [lerobot_environment() / "bin/ffmpeg", "-nostdin", "-i", video, "-vf", "scale=224:224:flags=lanczos"]
    step = ["-t", "resize: {size: [224, 224]}"]
    contenders = [
        lambda: run_process(OFFLINE, *ffmpeg, *encoder, "-f", "mp4", "-y", fresh("out.mp4")),
        lambda: run(sample, *step),
    ]
    peer, ours = median_runs(contenders, rounds=5)
    detail = f"{ours.seconds:.2f} s against {peer.seconds:.2f} s"
    report("resize to 224x224", ours.seconds / peer.seconds, "times ffmpeg", detail, at_most=1.25)
    report_memory("resize", ours, run(as_one_long_episode(sample, 10), *step))


def as_one_long_episode(sample, times):
    """All of the sample's frames, so many times over, since memory must not depend on an episode's length either."""
    folder = fresh("long")
    refold.rewrite([refold.open(sample)] * times, folder)
    videos, tables = sorted(folder.rglob("*.mp4")), sorted(folder.glob("data/*/*.parquet"))
    joined = folder / "joined.mp4"
    with av.open(str(joined), "w") as output:
        stream, start = None, 0
        for video in videos:
            with av.open(str(video)) as part:
                stream = stream or output.add_stream_from_template(part.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, part.demux()):
                    packet.pts = packet.dts = start
                    packet.stream, start = stream, start + packet.duration
                    output.mux(packet)
    rows = pa.concat_tables(map(pq.read_table, tables))
    frames = np.arange(len(rows))
    numbering = {"episode_index": frames * 0, "frame_index": frames, "timestamp": (frames / 30).astype("f4")}
    for key, values in numbering.items():
        rows = rows.set_column(rows.column_names.index(key), key, pa.array(values))
    lines = sorted(folder.glob("meta/episodes/*/*.parquet"))
    for path in (*videos, *tables, *lines):
        path.unlink()
    joined.rename(videos[0])
    pq.write_table(rows, tables[0])
    pq.write_table(pa.table({"episode_index": [0], "length": [len(rows)]}), lines[0])
    return folder


def copy(sample):
    every_other = ["-t", f"filter: {{episodes: {list(range(0, 3 * COPIES_IN_A_GIGABYTE, 2))}}}"]
    for version, other in (("lerobot-v2.1", "lerobot"), ("lerobot", "lerobot-v2.1")):
        source = fresh("gigabyte")
        refold.rewrite([refold.open(sample)] * COPIES_IN_A_GIGABYTE, fresh("merged"), to="lerobot-v2.1")
        refold.rewrite(source.with_name("merged"), source, to=version)
        fresh("merged")
        warm(source)
        contenders = [
            lambda source=source: run_process("cp", "-r", source, fresh()),
            lambda source=source: run(source, *every_other),
            lambda source=source, other=other: run(source, "--to", other),
        ]
        peer, *ours = median_runs(contenders, rounds=3)
        for what, own in zip((f"filtering 1 GB of {version}", f"1 GB of {version} to {other}"), ours, strict=True):
            detail = f"{own.seconds:.2f} s against {peer.seconds:.2f} s"
            report(what, own.seconds / peer.seconds, "times cp -r", detail, at_most=3)
    tenfold = run_process(REFOLD, "run", *[source] * 10, fresh(), "--workers=2", "--to", other)
    report_memory("changing the version", ours[1], tenfold)


def convert():
    source = workload("jpeg_two_cameras")
    warm(source)
    flags = ["--to", "lerobot", "--fps", 10]
    (ours,) = median_runs([lambda: run(source, *flags, "--split", f"train[:{CONVERTED_EPISODES}]")], rounds=3)
    feed = [tfds_python("4.9.2"), PEERS / "tfds_feed.py", source, CONVERTED_EPISODES]
    for mode, at_least in (("default", 3), ("streaming", 1.7)):
        command = [
            lerobot_environment() / "bin/python",
            PEERS / "lerobot_convert.py",
            mode,
            fresh(),
            CONVERTED_EPISODES,
        ]
        seconds = float(run_offline(*command, *feed, env={"HF_HOME": str(fresh("home"))}).split()[-1])
        detail = f"{ours.seconds:.1f} s with start-up, against {seconds:.1f} s without"
        what = f"{CONVERTED_EPISODES} episodes of jpeg_two_cameras"
        report(what, seconds / ours.seconds, f"times lerobot's {mode} writer", detail, at_least=at_least)
    report_memory("converting", ours, run(source, *flags))


def main():
    if not os.environ.get("REFOLD_SAMPLES"):
        sys.exit("Set REFOLD_SAMPLES to the folder that holds data/lerobot.")
    sample = Path(os.environ["REFOLD_SAMPLES"]).resolve() / "data/lerobot/g1_av1_v30"
    resize(sample)
    copy(sample)
    convert()
