"""Write a LeRobot v3.0 workload with pyarrow and PyAV alone, so that no contender has had a hand in it.

Every episode of a camera repeats the same packets of a real AV1 recording; nothing that is measured may profit from it.
"""

import json
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 30
WIDTH = 16
TASK = "pick up the bottle"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
CAMERA = {
    "dtype": "video",
    "shape": [480, 640, 3],
    "names": ["height", "width", "channel"],
    "info": {
        "video.height": 480,
        "video.width": 640,
        "video.codec": "av1",
        "video.pix_fmt": "yuv420p",
        "video.is_depth_map": False,
        "video.fps": FPS,
        "video.channels": 3,
        "has_audio": False,
    },
}


class Layout(NamedTuple):
    episodes: int
    length: int
    episodes_per_file: int = 1000
    row_group_per_episode: bool = False
    unused_fields: int = 0
    has_cameras: bool = False


def _frames(episodes, layout, rng):
    index = np.arange(episodes.start * layout.length, episodes.stop * layout.length)
    episode, frame = np.divmod(index, layout.length)
    columns = {
        key: pa.FixedSizeListArray.from_arrays(rng.standard_normal(len(index) * WIDTH, np.float32), WIDTH)
        for key in ("observation.state", "action")
    }
    for number in range(layout.unused_fields):
        columns[f"observation.sensor{number}"] = rng.integers(0, 256, len(index), np.uint8).astype(np.float32)
    columns |= {"timestamp": (frame / FPS).astype(np.float32), "frame_index": frame, "episode_index": episode}
    return pa.table({**columns, "index": index, "task_index": np.zeros_like(index)})


def _feature(arrow_type):
    if pa.types.is_fixed_size_list(arrow_type):
        return {**_feature(arrow_type.value_type), "shape": [arrow_type.list_size]}
    return {"dtype": "float32" if arrow_type == pa.float32() else "int64", "shape": [1], "names": None}


def _write_video(path, footage, episodes, length):
    with av.open(str(footage)) as source, av.open(str(path), "w") as video:
        stream = video.add_stream_from_template(source.streams.video[0], opaque=True)
        clip = [(bytes(packet), packet.is_keyframe) for packet in islice(source.demux(video=0), length)]
        for frame in range(episodes * length):
            data, is_keyframe = clip[frame % length]
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), is_keyframe
            packet.pts, packet.dts, packet.duration = frame, frame, 1
            video.mux(packet)


def _episodes(layout, cameras):
    episode = np.arange(layout.episodes)
    file, place = np.divmod(episode, layout.episodes_per_file)
    zeros, seconds = np.zeros_like(episode), layout.length / FPS
    columns = {"episode_index": episode, "tasks": [[TASK]] * layout.episodes, "length": zeros + layout.length}
    columns |= {"dataset_from_index": episode * layout.length, "dataset_to_index": (episode + 1) * layout.length}
    columns |= {"meta/episodes/chunk_index": zeros, "meta/episodes/file_index": zeros}
    for part in ("data", *(f"videos/{key}" for key in cameras)):
        columns |= {f"{part}/chunk_index": zeros, f"{part}/file_index": file}
        if part != "data":
            columns |= {f"{part}/from_timestamp": place * seconds, f"{part}/to_timestamp": (place + 1) * seconds}
    return pa.table(columns)


def _tasks():
    # lerobot reads this with pandas, and takes the texts from the index.
    text = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": [text]}
    return pa.table({"task_index": [0], "task": [TASK]}, metadata={"pandas": json.dumps(pandas)})


def build(root, layout, footage):
    """`footage` has a 480x640 AV1 file for each camera."""

    def new(path):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        return root / path

    cameras = {f"observation.images.camera{number}": path for number, path in enumerate(footage)}
    rng, row_group = np.random.default_rng(0), layout.length if layout.row_group_per_episode else None
    for file, first in enumerate(range(0, layout.episodes, layout.episodes_per_file)):
        episodes = range(layout.episodes)[first : first + layout.episodes_per_file]
        frames = _frames(episodes, layout, rng)
        pq.write_table(frames, new(DATA_PATH.format(chunk_index=0, file_index=file)), row_group_size=row_group)
        for key, source in cameras.items():
            path = new(VIDEO_PATH.format(video_key=key, chunk_index=0, file_index=file))
            _write_video(path, source, len(episodes), layout.length)
    pq.write_table(_episodes(layout, cameras), new("meta/episodes/chunk-000/file-000.parquet"))
    pq.write_table(_tasks(), new("meta/tasks.parquet"))
    info = {
        "codebase_version": "v3.0",
        "robot_type": None,
        "fps": FPS,
        "total_episodes": layout.episodes,
        "total_frames": layout.episodes * layout.length,
        "total_tasks": 1,
        "splits": {"train": f"0:{layout.episodes}"},
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if cameras else None,
        "features": {field.name: _feature(field.type) for field in frames.schema} | dict.fromkeys(cameras, CAMERA),
    }
    new("meta/info.json").write_text(json.dumps(info, indent=2))
