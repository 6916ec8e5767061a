"""Runs beside lerobot and refold: read links as a trainer does, and run a checkpoint both ways."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import refold
import refold.lerobot

torch.set_num_threads(1)


def plain(item):
    return {key: value.numpy() if torch.is_tensor(value) else value for key, value in item.items()}


def upside_down(picture):
    return picture.flip(-2)


def opened(folder, offsets, flipped=False, **options):
    fps = json.loads(Path(folder, "meta/info.json").read_text())["fps"]
    deltas = {key: [offset / fps for offset in own] for key, own in offsets.items()} or None
    transforms = upside_down if flipped else None
    return LeRobotDataset("local/x", root=folder, delta_timestamps=deltas, image_transforms=transforms, **options)


def items(folder, offsets, **options):
    """Those at the edges of episodes, and some between."""
    dataset = opened(folder, offsets, **options)
    lengths = [dataset.meta.episodes[number]["length"] for number in dataset.episodes or range(dataset.num_episodes)]
    edges = (np.cumsum(lengths)[:, None] + [-2, -1, 0, 1]).ravel() % len(dataset)
    chosen = sorted({*edges.tolist(), *range(0, len(dataset), 7)})
    return {"length": len(dataset), "items": {index: plain(dataset[index]) for index in chosen}}


def batches(folder, offsets, start):
    dataset = opened(folder, offsets)
    dataset[0]  # So that a fork has open files to inherit.
    options = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    return [plain(batch) for batch in torch.utils.data.DataLoader(dataset, 4, **options)]


def commands(checkpoint, link, source, frame):
    """Between refold's `apply` and `invert` on a raw frame, and between lerobot's own on the prepared one."""
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors

    policy = ACTPolicy.from_pretrained(checkpoint).eval()
    raw = refold.open(source)[0].frame(frame)
    raw = {key: value for key, value in raw.items() if key.startswith("observation") or key == "task"}
    recipe = refold.Recipe.load(checkpoint, trained_on=link)
    inputs, trace = recipe.apply(raw)
    batch = {key: torch.from_numpy(np.array(inputs[key]))[None] for key in policy.config.input_features}
    ours = recipe.invert({"action": policy.predict_action_chunk(batch)[0].numpy()}, trace)["action"]
    before, after = make_pre_post_processors(policy.config, pretrained_path=checkpoint)
    prepared = opened(link, {"action": range(policy.config.chunk_size)})[frame]
    theirs = after(policy.predict_action_chunk(before({key: prepared[key] for key in policy.config.input_features})))
    return {"ours": ours, "theirs": theirs[0].numpy(), "raw": raw}


if __name__ == "__main__":
    requests = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_bytes(pickle.dumps([globals()[own.pop("call")](**own) for own in requests]))
