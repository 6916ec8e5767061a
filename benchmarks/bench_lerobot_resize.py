"""Resizing LeRobot's video, beside ffmpeg. It needs REFOLD_SAMPLES."""

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import refold
from benchmarks.harness import fresh, interleaved, run_process
from benchmarks.rewrites import av1_sample, report_memory, report_times, run
from scripts.environments import OFFLINE, lerobot_environment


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


def main():
    sample = av1_sample()
    (video,) = sample.rglob("*.mp4")
    encoder = ["-c:v", "libsvtav1", "-g", 2, "-crf", 30, "-preset", 12, "-pix_fmt", "yuv420p"]
    ffmpeg = [lerobot_environment() / "bin/ffmpeg", "-nostdin", "-i", video, "-vf", "scale=224:224:flags=lanczos"]
    step = ["-t", "resize: {size: [224, 224]}"]
    contenders = [
        lambda: run_process(OFFLINE, *ffmpeg, *encoder, "-f", "mp4", "-y", fresh("out.mp4")),
        lambda: run(sample, *step),
    ]
    peer, ours = interleaved(contenders)
    report_times("resize to 224x224", ours, peer, "times ffmpeg", at_most=1.25)
    report_memory("resize", ours, run(as_one_long_episode(sample, 10), *step))
