"""Recordings under keys that no format knows, in memory and in the HDF5 layout of examples/lab_format.py."""

import h5py
import numpy as np

import refold

JOINTS = ["shoulder", "elbow", "grip"]
FIELDS = {
    "arm/angles": {"role": "state", "names": JOINTS},
    "arm/targets": {"role": "action", "names": JOINTS},
    "goal": {"role": "instruction"},
}


def take(number, frames=None):
    frames, rng = frames or 3 + number % 3, np.random.default_rng(number)
    shade = (10 * number + 20 * np.arange(frames)).astype(np.uint8)[:, None, None, None]
    return {
        "cams/top/rgb": shade + np.zeros((1, 64, 64, 3), np.uint8),
        "cams/wrist/rgb": 255 - shade + np.zeros((1, 64, 64, 3), np.uint8),
        "arm/angles": rng.normal(size=(frames, 3)).astype(np.float32),
        "arm/targets": rng.normal(size=(frames, 3)).astype(np.float32),
        "goal": f"Stack cup {number}",
        "episode/success": number % 2 == 0,
    }


def in_memory(count=3):
    return refold.from_episodes([take(number) for number in range(count)], fps=10, fields=FIELDS)


def write_session(path, count=3):
    with h5py.File(path, "w") as file:
        file.attrs.update(lab_version=1, rate=10, joints=JOINTS)
        for number in range(count):
            values, group = take(number), file.create_group(f"take_{number}")
            group.attrs.update(goal=values.pop("goal"), success=values.pop("episode/success"))
            group.update(values)
    return path
