import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import check_transform, make_dataset
from tests.support import recipe, run_steps


def dataset_of(*keys):
    return make_dataset(
        Field(key, "image", "uint8", (8, 8, 3)) if "cam" in key else Field(key, shape=(2,)) for key in keys
    )


@pytest.mark.parametrize(
    "options",
    [
        {"keys": {"state": ["observation.state", "observation/state"], "action": "action"}, "cameras": "*"},
        {"cameras": {"front": "!*wrist*", "wrist": "*wrist*"}, "optional": ["wrist", "front"]},
    ],
)
def test_the_contract(options):
    check_transform({"choose": options})


def test_each_name_takes_its_first_candidate_and_the_inverse_gives_it_back():
    dataset = dataset_of("b", "c", "other", "top_cam", "wrist_cam", "episode/goal_cam")
    step = {"choose": {"keys": {"x": ["a", "c", "b"]}, "cameras": {"image": ["front_cam", "!wrist*"]}}}
    (episode,) = run_steps(dataset, step)[:1]
    assert set(episode) == {"x", "image"}
    np.testing.assert_array_equal(episode["x"], dataset[0]["c"])
    np.testing.assert_array_equal(episode["image"], dataset[0]["top_cam"])
    fitted = recipe(step).fit(dataset)
    inputs, trace = fitted.apply({key: dataset[0][key][0] for key in ("c", "top_cam")})
    assert set(fitted.invert(inputs, trace)) == {"c", "top_cam"}


def test_an_absent_camera_is_black_and_masked_with_a_warning():
    step = {"choose": {"cameras": {"top": "top*", "wrist": "wrist*"}, "optional": ["top", "wrist"]}}
    with pytest.warns(refold.RefoldWarning, match="no camera for 'wrist'"):
        frame = run_steps(dataset_of("top_cam"), step)[0].frame(0)
    assert (frame["top_mask"], frame["wrist_mask"], frame["wrist"].max()) == (True, False, 0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"keys": {"state": "state"}}, r"write `keys: \{state: KEY\}` with one of: joints, action/arm"),
        ({"keys": {"action": "action"}}, r"in parts: action/arm, action/hand.*concat"),
        ({"cameras": {"image": "*"}}, r"more than one.*`cameras: \{image: KEY\}` with one of: left_cam, right_cam"),
        ({"cameras": {"image": "joints"}}, "nothing is found for 'image'"),
        ({"cameras": ["left_cam", "top_cam"]}, "no image matches 'top_cam'"),
        ({"cameras": {"a": "left*", "b": "!right*"}}, "would be both 'a' and 'b'"),
        ({"cameras": "*", "keys": {"left_cam": "joints"}}, "'left_cam' is a camera"),
        ({"cameras": "*", "optional": ["wrist"]}, "`optional` takes names"),
        ({}, "give `keys` or `cameras`"),
    ],
)
def test_a_failure_says_what_to_change(options, complaint):
    with pytest.raises(refold.UsageError, match=complaint):
        run_steps(dataset_of("joints", "action/arm", "action/hand", "left_cam", "right_cam"), {"choose": options})


def test_in_a_mixture_each_source_gives_its_own_camera():
    sources = {"a": dataset_of("top_cam"), "b": dataset_of("front_cam", "wrist_cam"), "c": dataset_of("side_cam")}
    mixture = refold.Mixture({name: (dataset, 1, []) for name, dataset in sources.items()})
    cameras = {"image": ["front_cam", "!wrist*"], "wrist": "wrist*"}
    fitted = recipe({"choose": {"cameras": cameras, "optional": ["wrist"]}}).fit(mixture)
    batch = next(iter(refold.Loader(mixture, fitted, batch_size=36)))
    assert batch["image_mask"].all() and batch["image"].any(axis=(1, 2, 3)).all()
    assert batch["wrist_mask"].tolist() == [source == "b" for source in batch["source"]]
    frame = sources["a"][0].frame(0)
    inputs, _ = refold.Recipe.from_dict(fitted.to_dict()).apply(frame, source="a")
    np.testing.assert_array_equal(inputs["image"], frame["top_cam"])
