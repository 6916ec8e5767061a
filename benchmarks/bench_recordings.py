"""Raw recordings to LeRobot, beside h5py and rosbags feeding lerobot's writers. It needs REFOLD_SAMPLES.

Each has three 480x640 cameras at 50 Hz. Our start-up is timed, and theirs is not.
"""

import json
import os
import time
from functools import cache, partial

import h5py
import numpy as np

import refold
from benchmarks.harness import Run, fresh, interleaved, report, report_ratio, warm
from benchmarks.rewrites import MOST_MEGABYTES, PEERS, av1_sample, megabytes_of, report_times, run
from scripts.environments import converter_python, run_offline
from tests.recorded import MS, START, Bag, encoded, write_aloha

EPISODES, FRAMES = 3, 100
CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
TARGETS = {"default": 3, "streaming": 1.7}
TO_LEROBOT = ["--to", "lerobot"]


@cache
def footage(camera):
    episode = refold.open(av1_sample())[CAMERAS.index(camera)]
    key = next(key for key, field in episode.schema.items() if field.kind == "image")
    return np.stack([episode.frame(t)[key] for t in range(FRAMES)])


def aloha(compress):
    folder = fresh("source")
    for number in range(EPISODES):
        write_aloha(folder / f"episode_{number}.hdf5", 0, FRAMES, compress, CAMERAS, footage)
    return folder, []


def bags(episodes=EPISODES, frames=FRAMES, is_raw=False):
    folder, files = fresh("source"), {camera: [encoded(own) for own in footage(camera)] for camera in CAMERAS}
    for number in range(episodes):
        with Bag(folder / f"take_{number}") as bag:
            for now in range(0, 20 * frames, 5):
                for topic in ("/joint_states", "/joint_commands"):
                    bag.joints(START + now * MS, {f"joint{n}": np.sin(now / 500 + n) for n in range(14)}, topic)
                for camera in () if now % 20 else CAMERAS:
                    add, pictures = (bag.image, footage(camera)) if is_raw else (bag.compressed, files[camera])
                    add(START + now * MS, pictures[now // 20 % FRAMES], topic=f"/{camera}/image")
    topics = ["/joint_states", "/joint_commands", *(f"/{camera}/image" for camera in CAMERAS)]
    return folder, ["--read", f"topics={','.join(topics)}", "--fps", 50]


def lerobot(source, mode):
    python, variables = converter_python()
    said = run_offline(
        python, PEERS / "recordings_convert.py", mode, source, fresh(), env={**variables, "HF_HOME": str(fresh("home"))}
    )
    frames, seconds = said.split()[-2:]
    assert int(frames) == EPISODES * FRAMES
    return Run(float(seconds), 0)


def converting(what, source, flags):
    warm(source)
    ours, *peers = interleaved(
        [partial(run, source, *TO_LEROBOT, *flags), *(partial(lerobot, source, mode) for mode in TARGETS)]
    )
    for (mode, at_least), peer in zip(TARGETS.items(), peers, strict=True):
        report_times(what, ours, peer, f"times lerobot's {mode} writer", at_least, as_speed=True)
    report(f"{what}, peak memory", megabytes_of(ours), "MB", at_most=MOST_MEGABYTES)


def automatic_chunks():
    (folder := fresh("source")).mkdir()
    with h5py.File(folder / "episode.h5", "w") as file:
        file["action"] = np.zeros((3 * FRAMES, 7))
        file.create_dataset("camera", data=np.concatenate([footage(camera) for camera in CAMERAS]), compression="gzip")

    def timed(read):
        began = time.perf_counter()
        read()
        return time.perf_counter() - began

    def frame_by_frame():
        (episode,) = refold.open(folder)
        os.utime(folder / "episode.h5")  # So that no block is kept from the round before.
        for t in range(len(episode)):
            episode.frame(t)

    def whole():
        with h5py.File(folder / "episode.h5") as file:
            file["camera"][:]

    ours, theirs = interleaved([partial(timed, frame_by_frame), partial(timed, whole)])
    detail = f"{np.median(ours):.2f} s against {np.median(theirs):.2f} s"
    report_ratio(
        "gzip with automatic chunks, frame by frame",
        np.divide(ours, theirs),
        "times h5py's whole read",
        detail,
        at_most=1.5,
    )


def of_five_gigabytes():
    frames = 19 * FRAMES
    with h5py.File(write_aloha(fresh("source") / "episode_0.hdf5", 0, frames, cameras=()), "a") as file:
        for camera in CAMERAS:
            shape = footage(camera).shape[1:]
            pictures = file.create_dataset(f"observations/images/{camera}", (frames, *shape), "u1", chunks=(1, *shape))
            for start in range(0, frames, FRAMES):
                pictures[start : start + FRAMES] = footage(camera)
        path = file.filename
    done = run(path, *TO_LEROBOT)
    report("an HDF5 file of 5.3 GB, peak memory", done.megabytes, "MB", f"{done.seconds:.0f} s", at_most=MOST_MEGABYTES)
    source, flags = bags(1, frames, is_raw=True)
    done = run(source, *TO_LEROBOT, *flags)
    report("an MCAP file of 5.3 GB, peak memory", done.megabytes, "MB", f"{done.seconds:.0f} s", at_most=MOST_MEGABYTES)


def many_files():
    def convert(count):
        folder = fresh("source")
        for number in range(count):
            write_aloha(folder / f"episode_{number}.hdf5", number, 400, cameras=())
        return run(folder, *TO_LEROBOT)

    few, many = convert(500), convert(5000)
    detail = json.dumps({"500": [round(own) for own in few], "5,000": [round(own) for own in many]})
    report("ten times the files, peak memory", many.megabytes / few.megabytes, "times", f"seconds and MB: {detail}")


def main():
    automatic_chunks()
    converting("ALOHA, raw", *aloha(False))
    converting("ALOHA, JPEG", *aloha(True))
    converting("MCAP, JPEG", *bags())
    of_five_gigabytes()
    many_files()
