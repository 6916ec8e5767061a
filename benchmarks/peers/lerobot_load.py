"""lerobot's DataLoader, set up as its trainer does: lerobot_load.py SOURCE BATCH_SIZE plain|augmented|link.

The source's metadata chooses the back end. Both fetch a batch in one call, through `__getitems__`.
"""

import importlib
import sys

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.sampler import EpisodeAwareSampler
from torchvision.transforms import v2
from turns import take_turns

FPS, ACTIONS, SIZE = 30, 50, (224, 224)
WORKERS = 2  # One for each core.
TRANSFORMS = {
    "link": None,  # Its recipe has resized them.
    "plain": v2.Resize(SIZE, antialias=True),
    # The crop is also the resize, so that a picture is resampled once, and its colours change at the small size.
    "augmented": v2.Compose(
        [v2.RandomResizedCrop(SIZE, (0.9, 0.9), (4 / 3, 4 / 3), antialias=True), v2.ColorJitter(0.2, 0.2, 0.2, 0.05)]
    ),
}


def batch_sizes(source, batch_size, transform):
    if transform == "link":
        importlib.import_module("refold.lerobot")
    dataset = LeRobotDataset(
        "local/x",
        root=source,
        delta_timestamps={"action": [step / FPS for step in range(ACTIONS)]},
        image_transforms=TRANSFORMS[transform],
        video_backend="torchcodec",
        return_uint8=True,
    )
    episodes = dataset.meta.episodes
    loader = torch.utils.data.DataLoader(
        dataset,
        int(batch_size),
        sampler=EpisodeAwareSampler(episodes["dataset_from_index"], episodes["dataset_to_index"], shuffle=True),
        num_workers=WORKERS,
        prefetch_factor=4,
        persistent_workers=True,
        multiprocessing_context="spawn",
    )
    while True:
        for batch in loader:
            assert batch["action"].shape[1] == ACTIONS
            assert all(batch[key].shape[-2:] == SIZE for key in dataset.meta.camera_keys)
            yield len(batch["action"])


if __name__ == "__main__":
    take_turns(batch_sizes(*sys.argv[1:]), burst=WORKERS)
