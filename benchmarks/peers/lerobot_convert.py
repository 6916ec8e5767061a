"""Write what tfds_feed.py sends with lerobot, and print the seconds after start-up: MODE DEST COUNT FEED..."""

import os
import pickle
import subprocess
import sys
import time

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def frames_of(steps):
    columns = {key: values for key, values in steps.items() if key not in ("observation", "language_instruction")}
    for key, values in steps["observation"].items():
        columns[f"observation.{'images.' * (values.ndim == 4)}{key}"] = values
    for t, task in enumerate(steps["language_instruction"]):
        yield {key: np.atleast_1d(values[t]) for key, values in columns.items()}, task.decode()


def feature(value):
    if value.ndim == 3:
        return {"dtype": "video", "shape": value.shape, "names": ["height", "width", "channels"]}
    return {"dtype": value.dtype.name, "shape": value.shape, "names": None}


if __name__ == "__main__":
    mode, dest, count, *command = sys.argv[1:]
    feed = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, "SVT_LOG": "1"})
    pickle.load(feed.stdout)
    began, dataset = time.perf_counter(), None
    feed.stdin.close()
    options = {"streaming_encoding": True, "encoder_drop_on_full": False} if mode == "streaming" else {}
    for _ in range(int(count)):
        for frame, task in frames_of(pickle.load(feed.stdout)):
            if dataset is None:
                features = {key: feature(value) for key, value in frame.items()}
                dataset = LeRobotDataset.create("local/x", 10, features, root=dest, **options)
            dataset.add_frame({**frame, "task": task})
        dataset.save_episode()
    dataset.finalize()
    print(time.perf_counter() - began)
    feed.wait()
