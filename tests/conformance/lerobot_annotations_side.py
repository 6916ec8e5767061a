"""Runs in lerobot's environment: print what lerobot makes of each frame's annotations, for each folder given."""

import json
import sys
from pathlib import Path

from lerobot.datasets import LeRobotDataset
from lerobot.datasets.language_render import active_at, emitted_at
from lerobot.datasets.scores import load_scores
from lerobot.rewards.sarm.sarm_utils import find_stage_and_tau


def describe(folder):
    dataset = LeRobotDataset("local/test", root=folder)
    scores = {row["index"]: row["number"] for row in load_scores(dataset, "value", download=False)}
    stages = list(json.loads((folder / "meta/temporal_proportions_sparse.json").read_text()))
    for item in dataset:
        time, persistent = float(item["timestamp"]), item["language_persistent"]
        rows = {"persistent": persistent, "events": item["language_events"]}
        episode = dataset.meta.episodes[int(item["episode_index"])]
        ranges = [episode[f"sparse_subtask_{name}"] for name in ("names", "start_frames", "end_frames")]
        boxes = {}
        for camera in dataset.meta.camera_keys:
            if answer := emitted_at(time, **rows, style="vqa", role="assistant", camera=camera):
                box = json.loads(answer["content"])["detections"][0]["bbox"]
                height, width = item[camera].shape[1:]
                left, top, right, bottom = (round(x * side) for x, side in zip(box, [width, height] * 2, strict=True))
                boxes[camera] = [box, float(item[camera][:, top:bottom, left:right].mean())]
        yield {
            "number": int(item["number"]),
            "subtask": active_at(time, persistent=persistent, style="subtask")["content"],
            "stage": stages[find_stage_and_tau(int(item["frame_index"]), episode["length"], *ranges, stages, None)[0]],
            "score": scores.get(int(item["index"])),
            "speaks": emitted_at(time, **rows, role="assistant", tool_name="say") is not None,
            "boxes": boxes,
        }


print(json.dumps({folder: list(describe(Path(folder))) for folder in sys.argv[1:]}))
