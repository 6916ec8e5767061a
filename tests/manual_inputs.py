"""The files that some pages of the manual take their reader to have."""

import json

import h5py

from tests.recipe.test_checkpoints import recordings
from tests.recorded import numbers, write_aloha, write_arm, write_demos, write_robotwin


def of_recordings(folder, data):
    for number in range(2):
        write_aloha(folder / f"aloha/episode_{number}.hdf5", compress=True)
        write_arm(folder / f"bags/take_{number}")
    write_demos(folder / "robomimic.hdf5", 2)
    (folder / "libero").mkdir()
    write_demos(folder / "libero/task.hdf5", 2, {"problem_info": json.dumps({"language_instruction": "open it"})})
    write_robotwin(folder / "robotwin")
    with h5py.File(folder / "own.h5", "w") as file:
        file["runs/take0/q"] = numbers(0, 3, 2)
    real = {"isaac.hdf5": "isaaclab-stack/*.hdf5", "maniskill": "maniskill-pickcube", "pusht.zarr": "pusht/*.zarr"}
    for name, pattern in real.items():
        (folder / name).symlink_to(next((data / "recordings").glob(pattern)))


def of_checkpoints(folder, data):
    (folder / "checkpoint").symlink_to(data / "checkpoints/act")
    recordings(folder / "robot-takes", act=folder / "checkpoint")


INPUTS = {"recordings.md": of_recordings, "checkpoints.md": of_checkpoints}
