"""The steps and options that are there because some policy was trained with them."""

import numpy as np
import pytest

import refold
from refold.media.resample import Box, Filter, resample
from refold.testing import check_transform
from tests.support import recipe

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


@pytest.mark.parametrize(
    "step",
    [
        {"random_crop": {"fraction": 0.7}},
        {"random_crop": {"size": [20, 9]}},
        {"resize": {"size": 17, "fit": "outside", "interpolation": "overlap", "depth_interpolation": "overlap"}},
        {"remove_punctuation": {"keys": ["language_instruction"]}},
        {"binarize": {"keys": ["action"], "flip": True}},
    ],
)
def test_the_contract(step):
    check_transform(step)


def test_a_random_crop_reaches_every_place_and_is_central_on_the_robot():
    crop = recipe({"random_crop": {"fraction": 0.92}})
    places = {IMAGE[y : y + 18, x : x + 27].tobytes(): (y, x) for y in range(3) for x in range(4)}
    drawn = {places[crop.apply({"image": IMAGE}, training=True, seed=seed)[0]["image"].tobytes()] for seed in range(99)}
    assert len(drawn) == 12
    assert places[crop.apply({"image": IMAGE})[0]["image"].tobytes()] == (1, 1)
    with pytest.raises(refold.UsageError, match="smaller than the crop"):
        recipe({"random_crop": {"size": 21}}).apply({"image": IMAGE})


def test_outside_brings_the_short_side_to_the_size():
    outside = recipe({"resize": {"size": 11, "fit": "outside"}})
    assert outside.apply({"image": IMAGE[:, :29]})[0]["image"].shape == (11, 16, 3)
    assert outside.apply({"image": IMAGE[:, :10]})[0]["image"].shape == (22, 11, 3)


@pytest.mark.parametrize("size", [(7, 11), (33, 31), (20, 45)])
@pytest.mark.parametrize("box", [Box(0, 0, 30, 20), Box(3, 2, 29, 15)])
def test_overlap_is_the_mean_over_each_footprint(box, size):
    inside = IMAGE[box.top : box.bottom, box.left : box.right].astype(float)
    fine = inside.repeat(size[0], axis=0).repeat(size[1], axis=1)
    expected = fine.reshape(size[0], inside.shape[0], size[1], inside.shape[1], 3).mean(axis=(1, 3))
    assert np.abs(resample(IMAGE, box, size, Filter("overlap")) - expected).max() <= 0.501


def test_punctuation_goes_and_letters_of_any_script_stay():
    cleaned, _ = recipe({"remove_punctuation": "task"}).apply({"task": "Öffne, bitte: die_Tür\n2! 開ける。"})
    assert cleaned["task"] == "Öffne bitte die_Tür\n2 開ける"
