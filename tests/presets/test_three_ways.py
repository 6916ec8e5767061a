"""A raw frame gives the same through a rewrite and the loader, through the loader alone, and on the robot.

A made-up tokenizer stands in for each policy's own.
"""

import numpy as np
import pytest

import refold
from refold.recipe.presets import POLICIES
from tests.presets.stand_ins import load, recordings
from tests.support import psnr

# JPEG at quality 95, and AV1 as LeRobot sets it up, over the whole picture.
LEAST_DECIBELS = {"jpeg": 35, "video": 30}
FITTED_BY_A_REWRITE = ("act", "diffusion", "octo", "openvla", "openvla-oft", "smolvla")


def samples_of(dataset, recipe, count=None, **options):
    loader = refold.Loader(dataset, recipe, batch_size=1, **{"shuffle": False, "training": False, **options})
    found = []
    for batch in loader:
        found.append({key: values[0] for key, values in batch.items()})
        if len(found) == count:
            break
    return found, loader.recipe


def served(dataset, recipe, count=None):
    stream, found, plan = recipe.stream(), [], recipe.plan(dataset.schema)
    for episode in (episode for episode in dataset if plan.run(episode) is not None):
        stream.reset()
        for t in range(len(episode)):
            found.append(stream.apply({key: value for key, value in episode.frame(t).items() if key != "action"}))
            if len(found) == count:
                return found
    return found


def assert_three_ways_agree(name, tokenizer, dataset, folder, codec=None, count=None):
    recipe = load(name, tokenizer).fit(dataset)
    schema = recipe.plan(dataset.schema).schema
    alone, _ = samples_of(dataset, recipe, count)

    # The rewrite fits for itself, and the loader finds that state beside the data.
    refold.rewrite(dataset, folder / "stored", load(name, tokenizer))
    stored = refold.open(folder / "stored")
    own_state = load(name, tokenizer) if name in FITTED_BY_A_REWRITE else recipe
    rewritten, from_loader = samples_of(stored, own_state, count)
    if name != "gr00t-eef":  # Its action has two sets of statistics.
        assert from_loader.statistics().keys() == recipe.statistics().keys()

    from_loader.save(folder / "fitted.json")
    robot = refold.Recipe.load(folder / "fitted.json")
    for expected, again, (inputs, trace) in zip(alone, rewritten, served(dataset, robot, count), strict=True):
        padded = {"action_mask"} if name == "pi0-fast" else set()  # A batch pads its rows of ids.
        assert expected.keys() == again.keys() == schema.keys() | padded
        assert inputs.keys() == {key for key in schema if not key.startswith(("action", "sequence"))}
        for key, field in schema.items():
            if key in inputs:
                np.testing.assert_array_equal(inputs[key], expected[key], err_msg=key, strict=field.is_numeric)
            if codec and field.kind == "image" and not np.array_equal(again[key], expected[key]):
                scale = 1.0 if field.dtype == "uint8" else 127.5
                assert psnr(again[key] * scale, expected[key] * scale) > LEAST_DECIBELS[codec], key
            else:
                np.testing.assert_array_equal(again[key], expected[key], err_msg=key, strict=field.is_numeric)
        assert (
            robot.invert({"action": expected["action"]}, trace)["action"].shape[-1:] == dataset.schema["action"].shape
        )
    return recipe, stored


@pytest.fixture(scope="module", params=["rlds", "lerobot"])
def lossless(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    if request.param == "rlds":
        refold.rewrite(recordings([(60, 80), (45, 35)], lengths=(16, 5, 3, 1)), folder, to="rlds")
    else:
        refold.rewrite(recordings([(60, 80)], lengths=(16, 5, 3, 1)), folder, to="lerobot", fps=10, images=True)
    return folder


@pytest.mark.parametrize("name", POLICIES)
def test_with_lossless_images_everything_is_equal(name, lossless, tokenizer, tmp_path):
    # Statistics for each step of a chunk need an episode that is as long.
    dataset = refold.open(lossless, "train" if name == "gr00t-eef" else "train[1:]")
    recipe, stored = assert_three_ways_agree(name, tokenizer, dataset, tmp_path)
    augmented = [samples_of(each, recipe, 3, shuffle=True, training=True, seed=5)[0] for each in (dataset, stored)]
    np.testing.assert_equal(*augmented)


@pytest.mark.parametrize("name", ["gr00t", "octo", "openvla", "pi0", "smolvla"])  # The others store images as these do.
@pytest.mark.parametrize(
    ("folder", "split", "codec"),
    [
        ("rlds/bridge_dataset", "train[:2]", "jpeg"),
        ("rlds-schemas/libero_10_no_noops", "train", "jpeg"),
        ("lerobot/synth_multicam_depth_v30", "train", "video"),
    ],
)
@pytest.mark.slow
def test_on_the_samples(name, folder, split, codec, samples, tokenizer, tmp_path):
    dataset = refold.open(samples / "data" / folder, split=split)
    assert_three_ways_agree(name, tokenizer, dataset, tmp_path, codec, count=13)


def test_open_x_repairs_once_and_never_on_the_robot(tmp_path):
    dataset, recipe = recordings([(60, 80), (45, 35)]), refold.Recipe.load("oxe/utaustin_mutex")
    refold.rewrite(dataset, tmp_path / "stored", recipe, to="rlds")
    alone, rewritten = (samples_of(each, recipe, 3)[0] for each in (dataset, refold.open(tmp_path / "stored")))
    for t, (expected, again) in enumerate(zip(alone, rewritten, strict=True)):
        frame = dataset[0].frame(t)
        cameras = [key for key in frame if "image" in key]
        inputs, _ = recipe.apply({**frame, **{key: frame[key][..., ::-1] for key in cameras}})
        np.testing.assert_equal(inputs, expected)
        assert all(psnr(again.pop(key), expected.pop(key)) > LEAST_DECIBELS["jpeg"] for key in cameras)
        np.testing.assert_equal(again, expected)
