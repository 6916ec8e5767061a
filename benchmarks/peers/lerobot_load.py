"""Samples per second of lerobot's DataLoader, set up as its trainer does: lerobot_load.py SOURCE BATCH_SIZE."""

import sys
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

source, batch_size = sys.argv[1], int(sys.argv[2])
resize = v2.Resize((224, 224), v2.InterpolationMode.BILINEAR, antialias=True)
dataset = LeRobotDataset("local/x", root=source, video_backend="torchcodec", return_uint8=True, image_transforms=resize)

rates = []
# One worker for each core, and the trainer's default. The first epoch of each also starts the workers.
for workers in (2, 4):
    loader = torch.utils.data.DataLoader(dataset, batch_size, True, num_workers=workers, persistent_workers=True)
    next(iter(loader))
    began = time.perf_counter()
    count = sum(len(batch["action"]) for batch in loader)
    rates.append(count / (time.perf_counter() - began))
    del loader
print(max(rates))
