"""A lab's own converter into lerobot's writer, which prints its seconds after start-up: MODE SOURCE DEST."""

import os
import sys
import time
from pathlib import Path

import cv2
import h5py
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot_convert import feature
from rosbags.highlevel import AnyReader

FPS = 50
NUMBERS = {
    "action": "action",
    "state": "observations/qpos",
    "qvel": "observations/qvel",
    "effort": "observations/effort",
}


def of_aloha(path):
    with h5py.File(path) as file:
        numbers = {key if key == "action" else f"observation.{key}": file[own][:] for key, own in NUMBERS.items()}
        for t in range(len(numbers["action"])):
            frame = {key: values[t] for key, values in numbers.items()}
            for name, pictures in file["observations/images"].items():
                stored = pictures[t]
                frame[f"observation.images.{name}"] = (
                    stored if stored.ndim == 3 else cv2.imdecode(stored, cv2.IMREAD_COLOR)
                )
            yield frame


def of_bag(path):
    """It holds the latest message of each topic, and decodes only those that a frame takes."""
    with AnyReader([path]) as reader:
        latest, due = {}, reader.start_time
        for connection, stamp, data in (*reader.messages(), (None, reader.end_time, None)):
            while stamp > due:
                messages = {own.topic: reader.deserialize(raw, own.msgtype) for own, raw in latest.values()}
                frame = {
                    "action": messages.pop("/joint_commands").position,
                    "observation.state": messages.pop("/joint_states").position,
                }
                for topic, message in messages.items():
                    frame[f"observation.images.{topic.split('/')[1]}"] = cv2.imdecode(
                        message.data, cv2.IMREAD_COLOR_RGB
                    )
                yield frame
                due += 10**9 // FPS
            if connection:
                latest[connection.id] = connection, data


if __name__ == "__main__":
    mode, source, dest = sys.argv[1:]
    os.environ["SVT_LOG"] = "1"
    began, dataset = time.perf_counter(), None
    options = {"streaming_encoding": True, "encoder_drop_on_full": False} if mode == "streaming" else {}
    for path in sorted(Path(source).iterdir()):
        for frame in of_bag(path) if path.is_dir() else of_aloha(path):
            if dataset is None:
                features = {key: feature(np.asarray(value)) for key, value in frame.items()}
                dataset = LeRobotDataset.create("local/x", FPS, features, root=dest, **options)
            dataset.add_frame({**frame, "task": ""})
        dataset.save_episode()
    dataset.finalize()
    print(dataset.meta.total_frames, time.perf_counter() - began)
