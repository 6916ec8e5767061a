"""The speed workloads, built once and cached. The real TFDS writes those in RLDS:

jpeg_two_cameras: 100 episodes of 40 steps, two 480x640 JPEG cameras, every other episode successful (1.2 GB).
png_with_depth: 40 episodes of 30 steps, one PNG camera and float32 depth (1.6 GB).

Those in LeRobot have a state and an action of 16 numbers, and are listed in `LEROBOT`.
"""

import json
import os
from pathlib import Path

from benchmarks import build_lerobot
from benchmarks.build_lerobot import Layout
from scripts.environments import LANCE, cached, lance_python, run_offline, tfds_python

_BUILDER = Path(__file__).with_name("peers") / "build_workload.py"
LEROBOT = {
    # A usual recording on one arm, with two 480x640 AV1 cameras.
    "desk": Layout(50, 240, episodes_per_file=25, row_group_per_episode=True, has_cameras=True),
    "numbers": Layout(4_000, 300),
    "numbers_small": Layout(400, 300),
    "numbers_recorded": Layout(4_000, 300, row_group_per_episode=True),
    "numbers_short_episodes": Layout(20_000, 60, episodes_per_file=5_000),
    "numbers_200_fields": Layout(4_000, 300, unused_fields=198),
    "numbers_tenfold": Layout(40_000, 300),
}


def workload(name):
    """The version folder."""
    with cached(f"workload-{name}", _BUILDER.read_text()) as (folder, is_new):
        if is_new:
            run_offline(tfds_python("4.9.2"), _BUILDER, name, folder)
    return folder / name / "1.0.0"


def lerobot_workload(name):
    """The dataset's folder. The cameras' footage comes from REFOLD_SAMPLES."""
    layout = LEROBOT[name]
    with cached(f"workload-{name}", (layout, Path(build_lerobot.__file__).read_text())) as (folder, is_new):
        if is_new:
            build_lerobot.build(folder / name, layout, _footage() if layout.has_cameras else [])
    return folder / name


def _footage():
    recording = Path(os.environ["REFOLD_SAMPLES"]) / "data/lerobot/g1_two_files_v30"
    first, second = sorted(recording.rglob("*.mp4"))
    return first, second


def lance_copy(source):
    """A LeRobot workload as `lerobot-lance-convert` writes it."""
    with cached(f"workload-{source.name}-lance", (source.parent.name, LANCE)) as (folder, is_new):
        if is_new:
            python, variables = lance_python()
            convert = [python, "-m", "lerobot_lancedb.convert"]
            run_offline(*convert, "--root", source, "--out", folder / source.name, env=variables)
    return folder / source.name


def repeated(source, times, folder):
    """An RLDS dataset with `times` as many episodes, whose shards are hard links to the source's."""
    info = json.loads((source / "dataset_info.json").read_text())
    (split,) = info["splits"]
    shards = sorted(source.glob("*.tfrecord-*")) * times
    folder.mkdir(parents=True)
    for number, shard in enumerate(shards):
        os.link(shard, folder / f"{info['name']}-train.tfrecord-{number:05}-of-{len(shards):05}")
    split.update(shardLengths=split["shardLengths"] * times, numBytes=str(int(split["numBytes"]) * times))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_bytes((source / "features.json").read_bytes())
    return folder
