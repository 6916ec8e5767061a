"""Runs in lerobot's environment: record, and end as a killed process does, with nothing finalised."""

import os
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

AXES = ["height", "width", "channels"]
FEATURES = {
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "pose": {"dtype": "float32", "shape": (2, 2), "names": None},
    "is_even": {"dtype": "bool", "shape": (1,), "names": None},
    "note": {"dtype": "string", "shape": (1,), "names": None},
    "observation.images.still": {"dtype": "image", "shape": (64, 96, 3), "names": AXES},
    "observation.images.front": {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
}


def record(root, lengths, pictures, **options):
    """The last episode is never saved."""
    dataset, number = LeRobotDataset.create("local/killed", 10, features=FEATURES, root=root, **options), 0
    for episode, length in enumerate(lengths):
        if episode:
            dataset.save_episode()
        for _ in range(length):
            frame = {"action": np.float32([number, episode]), "pose": np.full((2, 2), number, np.float32)}
            frame.update(is_even=np.array([number % 2 == 0]), note=f"row {number}", task=f"task {episode % 2}")
            dataset.add_frame({**frame, **{key: pictures[number] for key in FEATURES if "images" in key}})
            number += 1
    return dataset


if __name__ == "__main__":
    folder, lengths = Path(sys.argv[1]), list(map(int, sys.argv[2:]))
    pictures = np.load(folder / "pictures.npy")
    still_open = [
        record(folder / "plain", lengths, pictures),
        record(folder / "batched", lengths, pictures, batch_encoding_size=100),
    ]
    os._exit(0)
