"""Runs in lerobot's environment: open datasets as a trainer does, and hand back what lerobot gives."""

import json
import pickle
import shutil
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

torch.set_num_threads(1)


def plain(item, dataset):
    """As numpy, with colour pictures as uint8 and the channels last."""
    values = {key: value.numpy() if torch.is_tensor(value) else value for key, value in item.items()}
    depth_keys = getattr(dataset.meta, "depth_keys", ())
    for key in dataset.meta.camera_keys:
        pictures = np.moveaxis(values[key], -3, -1)
        values[key] = pictures if key in depth_keys or "depth" in key else np.rint(pictures * 255).astype(np.uint8)
    return values


def read(folder, backend, most, offsets):
    """Up to `most` items, with the ends of every episode. `windows` repeats some with `delta_timestamps`."""
    dataset = LeRobotDataset("local/x", root=folder, video_backend=backend)
    starts = np.flatnonzero(np.array(dataset.hf_dataset.data.column("frame_index")) == 0)[:most]
    ends = np.concatenate([starts, (starts - 1) % len(dataset)])
    spread = np.random.default_rng(0).permutation(len(dataset))[:most]
    items = {index: plain(dataset[index], dataset) for index in dict.fromkeys([*spread.tolist(), *ends.tolist()])}
    keys = [key for key in dataset.features if key.startswith("action")][:1] + dataset.meta.video_keys
    deltas = {key: [offset / dataset.fps for offset in offsets] for key in keys}
    windowed = LeRobotDataset("local/x", root=folder, video_backend=backend, delta_timestamps=deltas)
    windows = {
        index: plain(windowed[index], windowed) for index in [*spread[:4].tolist(), *ends[:: len(starts)].tolist()]
    }
    next(iter(torch.utils.data.DataLoader(windowed, batch_size=2)))
    stats = {key: sorted(own) for key, own in (dataset.meta.stats or {}).items()}
    return {
        "length": len(dataset),
        "fps": dataset.fps,
        "items": items,
        "windows": windows,
        "keys": keys,
        "stats": stats,
    }


def upgrade(folder, to):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    convert_dataset("local/x", root=shutil.copytree(folder, to), push_to_hub=False)
    return {}


def delete(folder, to, episodes):
    from lerobot.datasets.dataset_tools import delete_episodes

    delete_episodes(LeRobotDataset("local/x", root=folder), episodes, output_dir=to, repo_id="local/y")
    return {}


answers = []
for request in json.loads(Path(sys.argv[1]).read_text()):
    try:
        answers.append(globals()[request.pop("call")](**request))
    except Exception:
        answers.append({"error": traceback.format_exc()})
Path(sys.argv[2]).write_bytes(pickle.dumps(answers))
