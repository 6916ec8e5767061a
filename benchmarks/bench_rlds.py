"""Rewriting RLDS, as whole processes with two workers, beside tf.data on TensorFlow 2.13, the codecs and `cp -r`."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

import refold
from benchmarks.harness import REFOLD, SCRATCH, Run, fresh, median_runs, report, run_process, warm
from benchmarks.workloads import repeated, workload
from refold.formats.rlds.example import BYTES, make_feature, parse_example, serialize_example, values_of
from refold.formats.rlds.tfrecord import write_record
from refold.utils.threads import keep_freed_memory
from scripts.environments import OFFLINE, tfds_python

PEER = Path(__file__).with_name("peers") / "tfdata_resize.py"
RESIZE = "resize_and_jpeg_encode"
CAMERAS = ["observation/image", "observation/wrist_image"]


def mod(source, mods):
    flags = {"dataset": source.parent.name, "data_dir": source.parents[1], "target_dir": fresh(), "mods": mods}
    return run_process(REFOLD, "mod", *(f"--{name}={value}" for name, value in flags.items()), "--n_workers=2")


def resize(name, at_least=None):
    source = workload(name)
    warm(source)
    peer = run_process(OFFLINE, tfds_python("4.9.2"), PEER, source, fresh("peer"))
    ours = mod(source, RESIZE)
    detail = f"{ours.seconds:.1f} s against {peer.seconds:.1f} s"
    report(f"{name}, resize", peer.seconds / ours.seconds, "times tf.data", detail, at_least=at_least)
    report(f"{name}, peak memory", ours.megabytes, "MB", f"tf.data: {peer.megabytes:.0f} MB", at_most=300)
    compare_quality(name, source, SCRATCH / "out", SCRATCH / "peer")
    return ours


def first_images(folder):
    """The first camera in the first record below a folder, decoded by Pillow."""
    with min(folder.rglob("*.tfrecord-00000-*")).open("rb") as file:
        size = int.from_bytes(file.read(12)[:8], "little")
        features = parse_example(memoryview(file.read(size)))
    return [Image.open(io.BytesIO(stored)) for stored in values_of(features[f"steps/{CAMERAS[0]}"])]


def compare_quality(name, source, ours, peer):
    """Both outputs against Pillow's Lanczos3 in floats, which shares no code with either resampler."""
    exact = [
        np.dstack([plane.convert("F").resize((256, 256), Image.Resampling.LANCZOS) for plane in image.split()])
        for image in first_images(source)
    ]
    errors = (np.array(first_images(folder)) - np.clip(exact, 0, 255) for folder in (ours, peer))
    our_psnr, peer_psnr = (10 * np.log10(255**2 / np.mean(error**2)) for error in errors)
    detail = f"{our_psnr:.2f} dB against {peer_psnr:.2f} dB"
    report(f"{name}, PSNR", our_psnr - peer_psnr, "dB above tf.data", detail, at_least=-0.05)


def codec_floor():
    """Two threads decode every source JPEG from memory and encode a 256x256 frame for each, with the same settings."""
    source = workload("jpeg_two_cameras")
    stored = [blob for episode in refold.open(source) for key in CAMERAS for blob in episode.columns[key].blobs]
    small = [np.asarray(image.resize((256, 256), Image.Resampling.LANCZOS)) for image in first_images(source)]
    keep_freed_memory()

    def code(first):
        for number in range(first, len(stored), 2):
            simplejpeg.decode_jpeg(stored[number], fastdct=True)
            imagecodecs.jpeg8_encode(small[number % len(small)], 95, subsampling="420")

    def floor():
        began = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(code, range(2)))
        return Run(time.perf_counter() - began, 0)

    bare, ours = median_runs([floor, lambda: mod(source, RESIZE)], rounds=3)
    detail = f"{ours.seconds:.1f} s against {bare.seconds:.1f} s"
    report("jpeg_two_cameras, resize", ours.seconds / bare.seconds, "times the codec floor", detail, at_most=1.5)


def filter_success():
    source = workload("jpeg_two_cameras")
    warm(source)
    contenders = [lambda: run_process("cp", "-r", source, fresh()), lambda: mod(source, "filter_success")]
    copy, ours = median_runs(contenders, rounds=7)
    detail = f"{ours.seconds:.2f} s against {copy.seconds:.2f} s"
    report("filter_success", ours.seconds / copy.seconds, "times cp -r", detail, at_most=2)


def one_episode(frames):
    """A dataset of a single episode of the workload's two cameras, and the size of its record."""
    source, folder = workload("jpeg_two_cameras"), fresh("long") / "long" / "1.0.0"
    refold.rewrite(refold.open(source, "train[:1]"), folder, refold.Recipe.from_dict([{"select": CAMERAS}]))
    columns = refold.open(source)[0].columns
    lists = {f"steps/{key}": make_feature(BYTES, (columns[key].blobs * frames)[:frames]) for key in CAMERAS}
    with next(folder.glob("*.tfrecord-*")).open("wb") as file:
        size = write_record(file, serialize_example(lists))
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["numBytes"] = str(size)
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder, size / 1e6


def main():
    (start,) = median_runs([lambda: run_process(REFOLD, "--help")], rounds=9)
    report("refold --help", start.seconds, "s", at_most=0.3)
    filter_success()
    usual = resize("jpeg_two_cameras", at_least=4.5)
    codec_floor()
    resize("png_with_depth")

    tenfold = mod(repeated(workload("jpeg_two_cameras"), 10, fresh("tenfold") / "tenfold" / "1.0.0"), RESIZE)
    detail = f"{tenfold.seconds / usual.seconds:.1f} times the time"
    report("ten times the episodes, peak memory", tenfold.megabytes, "MB", detail, at_most=300)

    short = mod(one_episode(10)[0], RESIZE)
    folder, record = one_episode(5000)
    long = mod(folder, RESIZE)
    added = long.megabytes - short.megabytes
    detail = f"{added:.0f} MB for a record of {record:.0f} MB, in {long.seconds:.1f} s"
    report("one episode of 5,000 frames, added memory", added / record, "times its record", detail, at_most=3)
