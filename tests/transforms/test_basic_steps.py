import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import refold
from refold import DataError, Field, RefoldWarning, UsageError
from refold.testing import check_transform, make_dataset
from refold.transforms.vector.cast import convert
from tests.formats.rlds import records
from tests.support import recipe, run_steps, write_rlds


@pytest.mark.parametrize(
    "step",
    [
        {"resize": {"size": [10, 50]}},
        {"resize": {"size": 16, "fit": "pad", "emit": ["pixel_mask", "margins", "sizes"]}},
        {"resize": {"size": 16, "fit": "cover", "depth_interpolation": "bilinear"}},
        {"pad": {"mode": "reflect", "multiple_of": 20}},
        {"crop": {"area": 0.5}},
        {"rotate": {"degrees": 90}},
        {"rotate": {"degrees": 33}},
        {"random_resized_crop": {"size": 16, "ratio": [0.5, 2]}},
        {"random_rotate": {"degrees": 10}},
        {"color_jitter": {"brightness": 0.3, "hue": 0.1}},
        {"to_float": {"mean": [0.4, 0.5, 0.6], "std": 0.2, "channels_first": True}},
        {"to_float": {"range": [-1, 1]}},
        {"convert_depth": {"to": "m"}},
        {"convert_depth": {"to": "cm"}},
        {"encode": {"format": "jpeg"}},
        {"filter": {"length": {"min": 4}}},
        {"select": ["observation/*"]},
        {"drop": ["observation/image"]},
        {"rename": {"observation/*": "seen/*"}},
        {"cast": {"keys": ["action", "observation/image"], "dtype": "float64"}},
        {"declare": {"fields": {"observation/depth": {"camera": None}}}},
        "flip",
        "random_flip",
        "flip_channels",
    ],
    ids=str,
)
def test_each_step_keeps_the_contract(step):
    check_transform(step)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"where": "episode/score"}, [0, 2]),
        ({"where": "episode/score", "equals": 0.1}, [0]),
        ({"where": "episode/score", "min": 0, "max": 0.1}, [0, 1]),
        ({"where": "episode/outcome", "in": ["won", 0]}, [0, 2, 3]),
        ({"where": "episode/outcome", "equals": 0}, [0, 3]),
        ({"where": "task"}, [1, 2, 3]),
        ({"where": "task", "equals": "go", "exclude": True}, [0, 2, 3]),
        ({"where": "reward", "frames": "any"}, [1, 2, 3]),
        ({"where": "reward", "frames": "last", "min": 2}, [2, 3]),
        ({"length": {"min": 2, "max": 3}}, [1, 2]),
        ({"episodes": [0, "2.."]}, [0, 2, 3]),
        ({"episodes": {"train": "1..2"}, "where": "episode/score"}, [2]),
    ],
)
def test_filter(options, kept):
    outcome = Field("episode/outcome", "category", "int64", names=("lost", "drawn", "won"))
    fields = [Field("reward"), Field("task", "text", "string"), Field("episode/score"), outcome]
    episodes = [
        {"reward": range(i + 1), "task": [task] * (i + 1), "episode/score": score, outcome.key: i % 3}
        for i, (task, score) in enumerate([("", 0.1), ("go", 0), ("stop", 5), ("stop", np.nan)])
    ]
    assert [len(episode) - 1 for episode in run_steps(make_dataset(fields, episodes), {"filter": options})] == kept


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ({"filter": {"where": "reward", "min": 0}}, "passes in some frames and not in others"),
        ({"filter": {"where": "action"}}, "needs single values"),
        ({"filter": {"where": "language_instruction", "equals": True}}, "Quote it"),
        ({"filter": {"min": 3}}, "say which field"),
        ({"filter": {}}, "give a condition"),
        ({"rename": {"action": "reward"}}, "'reward' exists already"),
        ({"rename": {"action": "x", "reward": "x"}}, "the same name"),
        ({"drop": "*"}, "every field"),
        ({"cast": {"keys": "action", "dtype": "flaot32"}}, "Did you mean 'float32'"),
        ({"encode": {"keys": "observation/depth"}}, "JPEG cannot hold"),
        ({"encode": {"format": "png", "quality": 9}}, "PNG is lossless"),
        ({"flip_channels": "observation/depth"}, "takes kind image"),
        ({"declare": {"fields": {"action": {"kind": "image"}}}}, "kind image needs"),
        ({"declare": {"fields": {"observation/depth": {"camera": "action"}}}}, "must be a picture"),
    ],
)
def test_what_a_step_cannot_do_is_an_error(step, complaint):
    with pytest.raises(UsageError, match=complaint):
        run_steps(make_dataset(), step)


def test_renaming_swaps_and_keeps_cameras_attached():
    dataset = make_dataset()
    names = {"observation/image": "front", "action": "observation/state", "observation/state": "action"}
    episode = run_steps(dataset, {"rename": names})[0]
    assert episode.schema["observation/depth"].camera == "front"
    np.testing.assert_array_equal(episode["action"], dataset[0]["observation/state"])


def test_a_value_that_varies_cannot_become_an_episodes(tmp_path):
    with pytest.raises(DataError, match="differ from frame to frame"):
        refold.rewrite(make_dataset(), tmp_path, recipe({"rename": {"reward": "episode/reward"}}), to="rlds")


INTEGERS = ["uint8", "int8", "int32", "uint32", "int64", "uint64"]


@given(st.sampled_from(INTEGERS), st.sampled_from(INTEGERS), st.data())
def test_a_cast_between_integers_never_wraps(source, target, data):
    value = data.draw(st.integers(int(np.iinfo(source).min), int(np.iinfo(source).max)))
    nearest = min(max(value, int(np.iinfo(target).min)), int(np.iinfo(target).max))
    assert int(convert(np.array([value], source), target, clip=True)[0]) == nearest
    if nearest != value:
        with pytest.raises(DataError, match="out of range"):
            convert(np.array([value], source), target)


@pytest.mark.parametrize(
    ("value", "dtype", "complaint", "option", "result"),
    [
        (2.7, "int32", "lose its fraction", {"rounding": "truncate"}, 2),
        (2.0**63, "int64", "out of range", {"clip": True}, 2**63 - 1),
        (1e6, "float16", "out of range", {"clip": True}, 65504),
        (2**24 + 1, "float32", "would be rounded", {"rounding": "nearest"}, 2**24),
    ],
)
def test_a_cast_that_would_bend_a_value_needs_an_option(value, dtype, complaint, option, result):
    with pytest.raises(DataError, match=f"field 'x'.*{complaint}"):
        recipe({"cast": {"keys": "x", "dtype": dtype}}).apply({"x": value})
    assert recipe({"cast": {"keys": "x", "dtype": dtype, **option}}).apply({"x": value})[0]["x"].item() == result


def test_a_second_flip_of_the_channels_draws_a_warning_even_after_a_rename(tmp_path):
    steps = recipe("flip_channels", {"rename": {"observation/image": "front"}})
    refold.rewrite(make_dataset(), tmp_path / "once", steps, to="rlds")
    with pytest.warns(RefoldWarning, match="'front' were flipped once already"):
        refold.rewrite(tmp_path / "once", tmp_path / "twice", recipe("flip_channels"))
    np.testing.assert_array_equal(refold.open(tmp_path / "twice")[0]["front"], make_dataset()[0]["observation/image"])


def test_an_image_is_encoded_once_however_many_steps_change_it(tmp_path):
    source = write_rlds(tmp_path / "in", [Field("image", "image", "uint8", (24, 32, 3), "jpeg")])
    refold.rewrite(source, tmp_path / "out", recipe("flip_channels", "flip", {"encode": {"quality": 60}}))
    pixels = np.ascontiguousarray(refold.open(source)[0]["image"][0, :, ::-1, ::-1])
    Image.fromarray(pixels).save(tmp_path / "once.jpg", quality=60)
    assert records.examples(tmp_path / "out")[0]["steps/image"][1][0] == (tmp_path / "once.jpg").read_bytes()


def test_without_upscaling_smaller_images_keep_their_bytes(tmp_path):
    fields = [
        Field("any", "image", "uint8", (None, None, 3), "jpeg"),
        Field("wide", "image", "uint8", (9, 40, 3), "jpeg"),
    ]
    noise = np.random.default_rng(0).integers(0, 255, (40, 40, 3), np.uint8)
    source = write_rlds(tmp_path / "in", fields, [{"any": [noise[:8, :8], noise], "wide": [noise[:9]] * 2}])
    refold.rewrite(source, tmp_path / "out", recipe({"resize": {"size": 16, "upscale": False}}))
    (before,), (after,) = records.examples(source), records.examples(tmp_path / "out")
    assert after["steps/wide"] == before["steps/wide"] and after["steps/any"][1][0] == before["steps/any"][1][0]
    assert refold.open(tmp_path / "out")[0]["any"][1].shape == (16, 16, 3)
