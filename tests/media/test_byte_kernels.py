"""The single-precision kernels, against dense arithmetic in double precision."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refold.media.colour import Jitter, jitter
from refold.media.resample import Box, Filter, resample

HALF = 0.501


def harsh(*shape):
    """Noise, with black and white blocks on which Lanczos overshoots."""
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, shape, np.uint8)
    rows, columns = np.indices(shape[:2])
    image[rows < shape[0] // 2] = ((rows // 5 + columns // 7) % 2 * 255)[rows < shape[0] // 2][:, None]
    return image


def matrix(interpolation, start, stop, count, length):
    edges, old = np.linspace(start, stop, count + 1)[:, None], np.arange(length)
    if interpolation == "overlap":
        weights = (np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)).clip(0)
    else:
        x = (old + 0.5 - (edges[1:] + edges[:-1]) / 2) / max(1, (stop - start) / count)
        weights = np.sinc(x) * np.sinc(x / 3) * (np.abs(x) < 3)
    return weights / weights.sum(axis=1, keepdims=True)


def exactly(image, box, size, interpolation):
    down = matrix(interpolation, box.top, box.bottom, size[0], image.shape[0])
    across = matrix(interpolation, box.left, box.right, size[1], image.shape[1])
    return np.dstack([down @ plane @ across.T for plane in image.transpose(2, 0, 1).astype(float)]).clip(0, 255)


@pytest.mark.parametrize("interpolation", ["overlap", "lanczos3"])
@pytest.mark.parametrize(
    ("shape", "box", "size"),
    [
        ((480, 640, 3), None, (256, 341)),
        ((46, 61, 3), None, (51, 68)),
        ((60, 80, 4), Box(3.3, 10.7, 71.2, 59.5), (17, 90)),
        ((1500, 9, 1), None, (701, 4)),
        ((7, 1500, 2), None, (7, 1601)),
        ((800, 900, 3), None, (1, 2)),
        ((1, 1, 3), None, (5, 800)),
    ],
)
def test_resampled_bytes_are_rounded_once(interpolation, shape, box, size):
    image, box = harsh(*shape)[:, ::-1], box or Box(0, 0, shape[1], shape[0])
    found = resample(image, box, size, Filter(interpolation, precise=True))
    assert found.dtype == np.uint8
    assert np.abs(found - exactly(image, box, size, interpolation)).max() <= HALF


@pytest.mark.parametrize("shape", [(224, 224, 3), (5, 7, 3), (1, 1, 3), (9, 11, 4), (13, 3, 1)])
def test_jitter_is_its_formula(shape):
    image, by = harsh(*shape), Jitter(1.15, 0.85, 1.2, -0.04)
    colours = image[..., :3].astype(float)
    grey = colours.mean()
    if shape[2] > 1:
        to_yiq = np.array([[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
        y, i, q = np.moveaxis(colours @ to_yiq.T, 2, 0)
        chroma = (i + 1j * q) * by.saturation * np.exp(-2j * np.pi * by.hue)
        grey, colours = y.mean(), np.dstack([y, chroma.real, chroma.imag]) @ np.linalg.inv(to_yiq).T
    expected = by.brightness * (grey + by.contrast * (colours - grey))
    found = jitter(image, by)
    assert np.abs(found[..., :3] - expected.clip(0, 255)).max() <= HALF
    assert np.array_equal(found[..., 3:], image[..., 3:])
    np.testing.assert_allclose(jitter(image.astype(np.float32), by)[..., :3], expected, atol=1e-3)


def test_a_result_owes_nothing_to_earlier_pictures_or_other_threads():
    images = [harsh(side, side + 3, 3) for side in (90, 31, 64, 17)]
    by = Jitter(1.1, 0.9, 1.1, 0.02)

    def work(image):
        small = resample(image, Box(0, 0, *image.shape[1::-1]), (23, 29), Filter(precise=True))
        return small, jitter(small, by), jitter(image.astype(np.float32), by)

    def on_a_new_thread(image):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work, image).result()

    def after_nans(image):
        jitter(np.full((100, 100, 3), np.nan, np.float32), by)
        return work(image)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(after_nans, images * 5))
    for results, expected in zip(found, [*map(on_a_new_thread, images)] * 5, strict=True):
        assert all(map(np.array_equal, results, expected))
