"""The speed workloads, built once by the real TFDS and cached.

jpeg_two_cameras: 100 episodes of 40 steps, two 480x640 JPEG cameras, every other episode successful (1.2 GB).
png_with_depth: 40 episodes of 30 steps, one PNG camera and float32 depth (1.6 GB).
"""

import json
import os
from pathlib import Path

from scripts.environments import cached, run_offline, tfds_python

_BUILDER = Path(__file__).with_name("peers") / "build_workload.py"


def workload(name):
    """The version folder."""
    with cached(f"workload-{name}", _BUILDER.read_text()) as (folder, is_new):
        if is_new:
            run_offline(tfds_python("4.9.2"), _BUILDER, name, folder)
    return folder / name / "1.0.0"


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
