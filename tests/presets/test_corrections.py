"""What the released presets got wrong, and what becomes of the data that they made."""

import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import make_dataset
from tests.presets.stand_ins import load, recordings
from tests.presets.test_three_ways import samples_of

VECTORS = [Field("observation/state", shape=(2,)), Field("action", shape=(2,))]


def test_gr00t_changes_colours_in_training_only(tokenizer):
    recipe = load("gr00t", tokenizer).fit(recordings([(30, 40)]))
    frame = {"observation/image": np.full((30, 40, 3), 100, np.uint8), "observation/state": np.zeros(8)}
    frame["language_instruction"] = "go"
    assert (recipe.apply(frame)[0]["observation/image"] == 100).all()
    greys = [recipe.apply(frame, training=True, seed=seed)[0]["observation/image"].mean() for seed in range(8)]
    assert 69 <= min(greys) < 95 and 105 < max(greys) <= 131


@pytest.mark.parametrize("name", ["openvla", "openvla-oft"])
def test_episodes_with_no_instruction_count_only_in_the_statistics(name, tokenizer):
    fields = [Field("rgb", "image", "uint8", (8, 8, 3)), *VECTORS, Field("task", "text", "string")]
    episodes = [
        {
            "rgb": np.zeros((2, 8, 8, 3), np.uint8),
            "observation/state": np.eye(2),
            "action": np.eye(2) * size,
            "task": tasks,
        }
        for size, tasks in [(1, ["go", "go"]), (9, ["", ""]), (2, ["", "stop"])]
    ]
    dataset = make_dataset(fields, episodes)
    recipe = load(name, tokenizer).fit(dataset)
    assert len(samples_of(dataset, recipe)[0]) == 4
    assert recipe.statistics()["action"]["max"][0] == 9
    assert "task" in recipe.apply({"rgb": np.zeros((8, 8, 3), np.uint8), "observation/state": [0, 0], "task": ""})[0]


@pytest.mark.parametrize(
    "cameras",
    [
        "highres_image image",
        "image image2 hand_image",
        "image_0 image_1 image_2",
        "image_1 image_2 image_3",
        "image_side_1 image_side_2 image_wrist_1",
        "image_left image_right image_wrist",
        "image_front image_side_right image_wrist",
        "exterior_image_1_left exterior_image_2_left wrist_image_left",
        "wrist_image",
    ],
)
def test_openvla_takes_the_camera_that_it_was_trained_on(cameras, tokenizer):
    fields = [Field(f"observation/{name}", "image", "uint8", (8, 8, 3)) for name in reversed(cameras.split())]
    schema = make_dataset([*fields, *VECTORS, Field("task", "text", "string")]).schema
    plan = refold.Recipe(transforms=load("openvla", tokenizer).transforms[:1]).plan(schema)
    assert plan.lineage["image"].inputs == {f"observation/{cameras.split()[0]}"}


def test_what_the_released_openvla_stored_still_loads(tokenizer, tmp_path):
    dataset, preset = recordings([(30, 40)]), load("openvla", tokenizer)
    released = preset.to_dict()
    released["transforms"] = [step for step in released["transforms"] if "filter" not in step]
    cameras = released["transforms"][0]["choose"]["cameras"]
    cameras["image"] = ["observation/image", "observation/image_0", "*/rgb_static", "!*wrist*"]
    refold.rewrite(dataset, tmp_path / "stored", refold.Recipe.from_dict(released), to="rlds")
    stored, _ = samples_of(refold.open(tmp_path / "stored"), preset, 3)
    np.testing.assert_equal(stored, samples_of(dataset, preset.fit(dataset), 3)[0])

    cameras["image"] = ["observation/wrist_image"]
    dataset = recordings([(30, 40), (30, 40)])
    refold.rewrite(dataset, tmp_path / "wrist", refold.Recipe.from_dict(released), to="rlds")
    other = refold.open(tmp_path / "wrist")
    with pytest.raises(refold.UsageError, match="Start the recipe with the rewrite's steps"):
        preset.fit(other)


FLIP = {"binarize": {"keys": ["action"], "dims": [-1], "threshold": 0, "flip": True}}


@pytest.mark.parametrize(
    ("recipe", "told"),
    [
        ({"prepare": [FLIP]}, "prepare step 1 (binarize): it changes the values of the action 'action'"),
        ({"prepare": [FLIP]}, "the robot must undo it on each command that `invert` gives"),
        (
            {"prepare": [{"binarize": "observation/state"}, {"rename": {"observation/state": "joints"}}]},
            "the robot must do the same to each state before `apply`",
        ),
        ({"transforms": [FLIP]}, None),
        ({"prepare": [{"binarize": "reward"}, {"trim": {"start": 1}}, {"subsample": {"every": 2}}]}, None),
        ({"prepare": [{"rename": {"action": "command"}}, {"cast": {"keys": "command", "dtype": "float64"}}]}, None),
    ],
)
def test_prepare_says_what_it_leaves_to_the_robot(recipe, told):
    warnings = refold.Recipe.from_dict(recipe).plan(make_dataset([*VECTORS, Field("reward")]).schema).warnings
    assert [told in text for text in warnings if "robot" in text] == ([True] if told else [])
