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


def load(folder):
    return LeRobotDataset("local/x", root=folder)


def describe(folder):
    """Every item and the statistics, as a trainer gets them."""
    dataset = load(folder)
    return {"items": [plain(item, dataset) for item in dataset], "stats": dataset.meta.stats}


def upgrade(folder, to):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    convert_dataset("local/x", root=shutil.copytree(folder, to), push_to_hub=False)
    return describe(to)


def delete(folder, to, episodes):
    from lerobot.datasets.dataset_tools import delete_episodes

    delete_episodes(load(folder), episodes, output_dir=to, repo_id="local/y")
    return describe(to)


def split(folder, to, splits):
    from lerobot.datasets.dataset_tools import split_dataset

    split_dataset(load(folder), splits, output_dir=to)
    return {name: describe(Path(to, name)) for name in splits}


def merge(folders, to):
    from lerobot.datasets.dataset_tools import merge_datasets

    merge_datasets([load(folder) for folder in folders], "local/y", output_dir=to)
    return describe(to)


def resume(folder, to, frames):
    """Record an episode in which every number and pixel is 100."""

    def value(feature):
        is_picture = feature["dtype"] in ("image", "video")
        dtype = ("uint16" if feature["shape"][-1] == 1 else "uint8") if is_picture else feature["dtype"]
        return "text" if dtype == "string" else np.full(feature["shape"], 100).astype(dtype)

    dataset = LeRobotDataset.resume("local/x", root=shutil.copytree(folder, to))
    own = ("timestamp", "frame_index", "episode_index", "index", "task_index")
    for _ in range(frames):
        dataset.add_frame({key: value(f) for key, f in dataset.features.items() if key not in own} | {"task": "wave"})
    dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return describe(to)


def statistics(folder, to):
    from lerobot.datasets.dataset_tools import recompute_stats
    from lerobot.scripts.augment_dataset_quantile_stats import compute_quantile_stats_for_dataset

    dataset = load(shutil.copytree(folder, to))
    return {"measured": compute_quantile_stats_for_dataset(dataset), "recomputed": recompute_stats(dataset).meta.stats}


answers = []
for request in json.loads(Path(sys.argv[1]).read_text()):
    try:
        answers.append(globals()[request.pop("call")](**request))
    except Exception:
        answers.append({"error": traceback.format_exc()})
Path(sys.argv[2]).write_bytes(pickle.dumps(answers))
