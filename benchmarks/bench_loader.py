"""Samples per second at 224x224 on two cores, beside tf.data, lerobot, and two threads that only decode and resize.

The LeRobot part needs REFOLD_SAMPLES. Each figure is the better of two warm epochs.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import refold
from benchmarks.harness import REFOLD, SCRATCH, fresh, report, run_process, warm
from benchmarks.workloads import workload
from refold.data.column import Reading
from refold.media.resample import Box, Filter, resample
from scripts.environments import lerobot_python, run_offline, tfds_python

PEERS = Path(__file__).with_name("peers")
BATCH_SIZE = 32
CAMERAS = ["observation/image", "observation/wrist_image"]
EPOCHS = """
import sys, refold
loader = refold.Loader(refold.open(sys.argv[1]), refold.Recipe.from_dict([{"resize": {"size": 224}}]), 32, workers=2)
for _ in range(int(sys.argv[2])):
    for _ in loader:
        pass
"""


def best_rate(count_an_epoch):
    rates = []
    for _ in range(2):
        began = time.perf_counter()
        rates.append(count_an_epoch() / (time.perf_counter() - began))
    return max(rates)


def ours(source, steps, **options):
    loader = refold.Loader(refold.open(source), refold.Recipe.from_dict(steps), BATCH_SIZE, workers=2, **options)
    return best_rate(lambda: sum(len(batch["action"]) for batch in loader))


def bare(source, keys, interpolation, shuffled):
    """The episodes are open beforehand, and nothing is gathered into batches."""
    episodes = list(refold.open(source))
    frames = [(episode, np.array([t])) for episode in episodes for t in range(len(episode))]
    order = np.random.default_rng(0).permutation(len(frames)) if shuffled else np.arange(len(frames))

    def work(positions):
        for episode, frame in map(frames.__getitem__, positions):
            for key in keys:
                pixels = episode.columns[key].read(frame, Reading())[0].array()
                if pixels.shape[:2] != (224, 224):
                    resample(pixels, Box(0, 0, *pixels.shape[1::-1]), (224, 224), Filter(interpolation))
        return len(positions)

    with ThreadPoolExecutor(2) as pool:
        return best_rate(lambda: sum(pool.map(work, np.array_split(order, 2))))


def compare(what, rate, peer, peer_rate, bare_rate, at_least=None):
    detail = f"{rate:,.0f} against {peer_rate:,.0f} a second; bare {bare_rate:,.0f}"
    report(what, rate / peer_rate, f"times {peer}", detail, at_least=at_least)


def rlds():
    source = fresh("loader") / "jpeg"
    run_process(REFOLD, "run", workload("jpeg_two_cameras"), source, "-t", "resize: {size: 256}")
    warm(source)
    for interpolation, target in (("lanczos3", 3), ("bilinear", None)):
        steps = [{"select": [*CAMERAS, "observation/state", "action"]}]
        steps += [{"resize": {"size": 224, "interpolation": interpolation}}]
        peer = float(run_offline(tfds_python("4.9.2"), PEERS / "tfdata_load.py", source, interpolation, BATCH_SIZE))
        floor = bare(source, CAMERAS, interpolation, shuffled=True)
        compare(f"JPEG, {interpolation}", ours(source, steps), "tf.data", peer, floor, target)
    one, ten = (run_process(sys.executable, "-c", EPOCHS, source, epochs) for epochs in (1, 10))
    report(
        "peak memory, ten epochs", ten.megabytes / one.megabytes, "times one", f"{ten.megabytes:.0f} MB", at_most=1.1
    )


def lerobot(sample):
    root = fresh("loader")
    source, small, camera = root / "video", root / "small", ["observation.images.cam_high"]
    run_process(REFOLD, "run", *[sample] * 5, source)
    run_process(REFOLD, "run", source, small, "-t", "resize: {size: 224, interpolation: bilinear}")
    python, _ = lerobot_python("0.7.1")
    peer, peer_on_small = (
        float(run_offline(python, PEERS / "lerobot_load.py", folder, BATCH_SIZE, env={"HF_HOME": str(root / "hf")}))
        for folder in (source, small)
    )
    steps = [{"resize": {"size": 224, "interpolation": "bilinear"}}]
    compare("AV1, full shuffle", ours(source, steps), "lerobot", peer, bare(source, camera, "bilinear", True), 1.25)
    buffer = sum(map(len, refold.open(source))) * 224 * 224 * 3 // 20
    blocks = ours(source, steps, shuffle="block", buffer_bytes=buffer)
    compare("AV1, block shuffle", blocks, "lerobot", peer, bare(source, camera, "bilinear", False), 2)
    stored, floor = ours(small, steps), bare(small, camera, "bilinear", True)
    compare("AV1 stored at 224x224", stored, "lerobot on the original", peer, floor, 4)
    compare("AV1 stored at 224x224", stored, "lerobot on that copy", peer_on_small, floor)


def main():
    os.environ["REFOLD_CACHE"] = str(SCRATCH / "cache")
    try:
        rlds()
        if "REFOLD_SAMPLES" in os.environ:
            lerobot(Path(os.environ["REFOLD_SAMPLES"]) / "data/lerobot/g1_av1_v30")
    finally:
        os.environ["REFOLD_CACHE"] = str(SCRATCH.parent)
