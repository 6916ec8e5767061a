"""Writers name the fields of any other source by their meaning."""

import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import make_dataset
from tests.support import recipe

RGB, DEPTH, VECTOR = np.ones((2, 8, 8, 3), np.uint8), np.full((2, 8, 8), 700, np.uint16), np.ones((2, 2))
ADDED = {
    "rlds": {"is_first", "is_last"},
    "lerobot": {"timestamp", "frame_index", "episode_index", "index", "task_index"},
}
CAMERA = "observation.images."
# By the source's key: its values, its role, and its keys in LeRobot and in RLDS.
CASES = {
    "one of each": {
        "observations/images/top": (RGB, None, CAMERA + "top", "observation/top"),
        "depth": (DEPTH, None, CAMERA + "depth", "observation/depth"),
        "robot/q": (VECTOR, "state", "observation.state", "observation/state"),
        "cmd": (VECTOR, "action", "action", "action"),
        "goal": ("go", "instruction", "task", "language_instruction"),
        "sensors/force": (VECTOR, None, "sensors.force", "sensors/force"),
        "timestamp": ([1e9 + 0.1, 1e9 + 0.2], "time", "source.timestamp", "timestamp"),
        "task": ("family", None, "source.task", "task"),
        "episode/seed": (4, None, "episode/seed", "episode/seed"),
    },
    "several": {
        "cams/top/rgb": (RGB, None, CAMERA + "top", "observation/top"),
        "cams/wrist/rgb": (RGB, None, CAMERA + "wrist", "observation/wrist"),
        "cams/top/depth": (DEPTH, None, CAMERA + "top_depth", "observation/top_depth"),
        "robot/arm/q": (VECTOR, "state", "observation.state.arm", "observation/arm"),
        "robot/hand/q": (VECTOR, "state", "observation.state.hand", "observation/hand"),
        "cmd/arm": (VECTOR, "action", "action.arm", "action/arm"),
        "cmd/hand": (VECTOR, "action", "action.hand", "action/hand"),
    },
    "no one part tells them apart": {
        "cams/left/top/rgb": (RGB, None, CAMERA + "left_top", "observation/left_top"),
        "cams/left/low/rgb": (RGB, None, CAMERA + "left_low", "observation/left_low"),
        "cams/right/top/rgb": (RGB, None, CAMERA + "right_top", "observation/right_top"),
    },
    "a camera and a state of one name": {
        "cams.left": (RGB, None, CAMERA + "left", "observation/cams_left"),
        "q/left": (VECTOR, "state", "observation.state.left", "observation/q_left"),
        "q/right": (VECTOR, "state", "observation.state.right", "observation/right"),
    },
}


def convert(dataset, folder, to, *steps):
    refold.rewrite(dataset, folder, recipe(*steps), to=to, fps=5, images=to == "lerobot")
    return refold.open(folder)


@pytest.mark.parametrize("to", ["lerobot", "rlds"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_fields_are_named_by_their_meaning(tmp_path, case, to):
    fields = {key: {"role": role} for key, (_, role, *_) in case.items()}
    source = refold.from_episodes([{key: own[0] for key, own in case.items()}], fields=fields)
    output = convert(source, tmp_path / "out", to)
    names = {key: own[2 if to == "lerobot" else 3] for key, own in case.items()}
    assert set(output.schema) == {*names.values(), *ADDED[to], *["task"] * (to == "lerobot")}
    for old, new in names.items():
        assert (output.schema[new].role, output.schema[new].kind) == (case[old][1], source.schema[old].kind)
        assert output.schema[new].camera == names.get(source.schema[old].camera)
        np.testing.assert_equal(np.squeeze(output[0][new]), np.squeeze(source[0][old]))
    assert len(output.schema.with_role("time")) == (to == "lerobot" or "timestamp" in case)


@pytest.mark.parametrize(("to", "key"), [("lerobot", "task"), ("rlds", "language_instruction")])
def test_an_episodes_instruction_is_given_to_each_frame(tmp_path, to, key):
    source = refold.from_episodes([{"action": VECTOR, "episode/instruction": "go"}])
    assert convert(source, tmp_path / "out", to)[0][key] == ["go", "go"]


def test_a_usual_key_that_another_field_has_is_refused(tmp_path):
    source = refold.from_episodes([{"action": VECTOR, "cmd": VECTOR}], fields={"cmd": {"role": "action"}})
    with pytest.raises(refold.UsageError, match="'action' and 'cmd' would both be called 'action'"):
        convert(source, tmp_path / "out", "rlds")


def test_a_task_beside_an_instruction_stays_the_task_there_and_back(tmp_path):
    texts = {"task": ["wave"], "language_instruction": ["wave a hand"]}
    convert(make_dataset([Field(key, "text", "string") for key in texts], [texts]), tmp_path / "first", "lerobot")
    there = convert(tmp_path / "first", tmp_path / "there", "rlds")
    back = convert(there, tmp_path / "back", "lerobot")
    for key, text in texts.items():
        assert there[0][key] == back[0][key] == text


def test_an_instruction_under_a_key_of_its_own_keeps_it_between_rlds_and_lerobot(tmp_path):
    source = convert(make_dataset([Field("prompt", "text", "string")], [{"prompt": ["go"]}]), tmp_path / "in", "rlds")
    there = convert(source, tmp_path / "there", "lerobot")
    assert there[0]["prompt"] == there[0]["task"] == ["go"]
    assert list(convert(there, tmp_path / "back", "rlds").schema) == ["prompt"]
