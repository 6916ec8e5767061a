"""Resizing `jpeg_two_cameras`, beside tf.data on TensorFlow 2.13, and beside the codecs and the resampler alone."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

import refold
from benchmarks.harness import SCRATCH, Run, fresh, interleaved, report, run_process, warm
from benchmarks.rewrites import PEERS, RESIZE, megabytes_of, mod, report_times
from benchmarks.workloads import workload
from refold.formats.rlds.example import parse_example, values_of
from refold.media.resample import Box, Filter, resample_rgbx
from refold.utils.threads import keep_freed_memory
from scripts.environments import OFFLINE, tfds_python

CAMERAS = ["observation/image", "observation/wrist_image"]
FRAMES_AT_ONCE = 16


def resize(name, *others, at_least=None):
    """Returns our runs, and those of the other contenders."""
    source = workload(name)
    warm(source)

    def tfdata():
        return run_process(OFFLINE, tfds_python("4.9.2"), PEERS / "tfdata_resize.py", source, fresh("peer"))

    peer, ours, *rest = interleaved([tfdata, lambda: mod(source, RESIZE), *others])
    report_times(f"{name}, resize", ours, peer, "times tf.data", at_least, as_speed=True)
    report(f"{name}, peak memory", megabytes_of(ours), "MB", f"tf.data: {megabytes_of(peer):.0f} MB", at_most=300)
    compare_quality(name, source, SCRATCH / "out", SCRATCH / "peer")
    return ours, *rest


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


def bare_loop(groups):
    """Two threads decode, resample and encode groups of JPEGs from memory, with the rewrite's kernels and settings."""

    def decode(stored, into):
        simplejpeg.decode_jpeg(stored, "RGBX", fastdct=True, buffer=into)

    def code(group):
        height, width = simplejpeg.decode_jpeg_header(group[0])[:2]
        decoders = [partial(decode, stored) for stored in group]
        for pixels in resample_rgbx(decoders, (height, width), Box(0, 0, width, height), (256, 256), Filter()):
            imagecodecs.jpeg8_encode(pixels, 95, colorspace="RGBA", outcolorspace="YCBCR", subsampling="420")

    keep_freed_memory()
    began = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(code, groups))
    return Run(time.perf_counter() - began, 0)


def groups_of(dataset):
    cameras = (episode.columns[key].blobs for episode in dataset for key in CAMERAS)
    return [own[start : start + FRAMES_AT_ONCE] for own in cameras for start in range(0, len(own), FRAMES_AT_ONCE)]


def main():
    groups = groups_of(refold.open(workload("jpeg_two_cameras")))
    ours, bare = resize("jpeg_two_cameras", lambda: bare_loop(groups), at_least=5)
    report_times("jpeg_two_cameras, resize", ours, bare, "times decoding, resampling and encoding alone", at_most=1.2)
