"""Parts of a vector: declared, followed through steps, stored, and checked."""

import json
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import refold
from refold import Recipe
from refold.errors import UsageError
from refold.transforms.vector.poses import suggested_parts

PARTS = {"tool": {"span": [0, 7], "pose": "quat_xyzw"}, "gripper": {"span": [7, 8]}}
NAMES = ["x", "y", "z", "qx", "qy", "qz", "qw", "grip"]
WINDOW = {"window": {"keys": ["action"], "future": 4}}
DELTA = {"delta": {"keys": ["action"], "frame": "tool", "skip": ["gripper"]}}
TO_6D = {"convert_rotation": {"keys": ["action"], "to": "rot6d_rows"}}


def turning(frames=30, turns=0.3):
    """A tool that turns steadily about a slanted axis, with quaternions that keep their sign."""
    angles = np.linspace(0.1, turns * 2 * np.pi, frames)[:, None]
    quaternions = np.hstack([np.sin(angles / 2) * [0.6, 0, 0.8], np.cos(angles / 2)])
    return np.hstack([np.sin(angles * [1, 2, 3]), quaternions, np.cos(angles)])


def dataset(poses=None, **stated):
    poses = turning() if poses is None else poses
    episode = {"state": poses[:-1], "action": poses[1:], "task": "turn"}
    return refold.from_episodes(
        [episode], fps=10, fields=dict.fromkeys(["state", "action"], stated or {"parts": PARTS})
    )


def parts_after(*steps, key="action", source=None):
    schema = Recipe.from_dict(list(steps)).plan((source or dataset()).schema).schema
    return [part.describe() for part in schema[key].parts]


def run(source, *steps):
    return Recipe.from_dict(list(steps)).plan(source.schema).run(source[0])


def test_parts_follow_slicing_joining_and_padding():
    cut = {"slice": {"key": "action", "into": {"hand": "gripper", "wrist": [3, 8], "place": [0, 3], "half": [0, 5]}}}
    assert parts_after(cut, key="hand") == ["gripper [0, 1)"]
    assert parts_after(cut, key="wrist") == ["tool [0, 4) rotation quat_xyzw", "gripper [4, 5)"]
    assert parts_after(cut, key="place") == ["tool [0, 3)"]
    assert parts_after(cut, key="half") == []
    assert parts_after(TO_6D, {"pad_dims": {"keys": ["action"], "width": 32}}) == [
        "tool [0, 9) pose rot6d_rows",
        "gripper [9, 10)",
    ]
    joined = parts_after({"concat": {"keys": ["state", "action"], "into": "both"}}, key="both")
    assert joined[1:3] == ["state.gripper [7, 8)", "action.tool [8, 15) pose quat_xyzw"]


def test_options_take_a_parts_name():
    source = dataset()
    moved = run(source, {"delta": {"keys": ["action"], "dims": ["gripper"], "state_dims": ["gripper"]}})["action"]
    np.testing.assert_array_equal(moved[:, :7], turning()[1:, :7])
    np.testing.assert_allclose(moved[:, 7], np.diff(turning()[:, 7]))
    with pytest.raises(UsageError, match="Did you mean 'gripper'"):
        run(source, {"delta": {"keys": ["action"], "skip": ["griper"]}})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"tool": {"span": [0, 6], "pose": "quat_xyzw"}}, "has 6 dimensions, but it takes 7"),
        ({"tool": {"span": [2, 9], "pose": "quat_xyzw"}}, "it has 8 dimensions"),
        ({"tool": {"span": [3, 3]}}, "no dimension"),
        ({"tool": {"span": [0, 7], "pose": "quat"}}, "quat_xyzw"),
        ({"tool": {"span": [0, 7], "pose": "quat_xyzw", "unit": "degrees"}}, "holds no angles"),
        (
            {"a": {"span": [0, 3], "rotation": "rotvec"}, "b": {"span": [2, 5], "rotation": "rotvec"}},
            "share dimensions",
        ),
    ],
)
def test_wrong_parts_are_refused(parts, message):
    with pytest.raises(UsageError, match=message):
        dataset(parts=parts)


@pytest.mark.parametrize("step", [TO_6D, {"delta": {"keys": ["action"], "frame": "base"}}])
def test_a_form_is_suggested_and_never_guessed(step):
    with pytest.raises(UsageError, match=r"fields: {action: {parts: {tool: {span: \[0, 7\], pose: quat_xyzw}}}}"):
        run(dataset(names=NAMES), step)


@pytest.mark.parametrize(
    ("names", "suggested"),
    [
        (
            "l_qw l_qx l_qy l_qz r_x r_y r_z r_qw r_qx r_qy r_qz",
            ["[0, 4) rotation quat_wxyz", "[4, 11) pose quat_wxyz"],
        ),
        ("x y z rx ry rz rw", ["[0, 7) pose quat_xyzw"]),
        ("ee.x ee.y ee.z ee.wx ee.wy ee.wz", ["[0, 6) pose rotvec"]),
        ("x y z roll pitch yaw gripper", ["[0, 6) pose euler_extrinsic_xyz"]),
        ("elbow wrist_roll wrist_pitch wrist_yaw", []),
    ],
)
def test_what_names_suggest(names, suggested):
    field = refold.Field("action", shape=(len(names.split()),), names=names.split())
    assert [part.describe().split(" ", 1)[1] for part in suggested_parts(field)] == suggested


def test_subtracting_a_rotation_warns():
    with pytest.warns(refold.RefoldWarning, match="Add `frame: tool` or `frame: base`"):
        run(dataset(), {"delta": ["action"]})


@pytest.mark.parametrize("step", [TO_6D, DELTA])
def test_a_normalised_rotation_is_no_rotation(step):
    with pytest.raises(UsageError, match="before `normalize`"):
        Recipe.from_dict([{"normalize": ["action"]}, step]).fit(dataset())


def test_a_recipe_that_has_met_no_dataset_inverts_a_chunk():
    fields = {"action": {"parts": PARTS}, "state": {"parts": PARTS}}
    recipe = Recipe.from_dict(Recipe.from_dict({"fields": fields, "transforms": [WINDOW, DELTA, TO_6D]}).to_dict())
    _, trace = recipe.apply({"state": turning()[0]})
    chunk = run(dataset(), WINDOW, DELTA, TO_6D)["action"][0]
    np.testing.assert_allclose(recipe.invert({"action": chunk}, trace)["action"], turning()[1:5], atol=1e-6)


def test_an_observed_history_is_relative_to_its_last_frame_in_a_stream():
    steps = [{"window": {"keys": ["state"], "history": 2}}, {"delta": {**DELTA["delta"], "keys": ["state"]}}]
    stream, poses = Recipe.from_dict(steps).fit(dataset()).stream(), turning()
    served = [stream.apply({"state": pose})[0]["state"] for pose in poses[:-1]]
    np.testing.assert_allclose(served, run(dataset(), *steps)["state"], atol=1e-12)
    back = Rotation.from_quat(poses[5, 3:7]).inv()
    np.testing.assert_allclose(served[5][:, :3], back.apply(poses[3:6, :3] - poses[5, :3]), atol=1e-12)
    np.testing.assert_allclose(served[5][:, 3:7], (back * Rotation.from_quat(poses[3:6, 3:7])).as_quat(), atol=1e-12)


@pytest.mark.parametrize("form", ["quat_wxyz", "rotvec"])
@pytest.mark.parametrize("later", [[], [{"window": {"keys": ["state"], "history": 1}}]])
def test_continuity_is_the_same_in_training_and_on_the_robot(form, later):
    poses = turning(60, turns=2.2)
    flipped = poses.copy()
    flipped[poses[:, 6] < 0, 3:7] *= -1
    steps = [{"convert_rotation": {"keys": ["state"], "to": form, "continuous": True}}, *later]
    trained = run(dataset(flipped), *steps)["state"]
    vectors = np.linspace(0.1, 4.4 * np.pi, 60)[:, None] * [0.6, 0, 0.8]
    expected = vectors if form == "rotvec" else poses[:, [6, 3, 4, 5]]
    np.testing.assert_allclose((trained[:, -1] if later else trained)[:, 3:-1], expected[:-1], atol=1e-9)
    recipe = Recipe.from_dict(steps).fit(dataset(flipped))
    stream = recipe.stream()
    for _ in range(2):
        np.testing.assert_allclose([stream({"state": pose})[0]["state"] for pose in flipped[:-1]], trained, atol=1e-9)
        stream.reset()
    with pytest.raises(UsageError, match="stream"):
        recipe.apply({"state": poses[0]})


@pytest.mark.parametrize("to", ["lerobot", "rlds"])
def test_a_rewrite_stores_parts_and_is_inverted(to, tmp_path, cli):
    refold.rewrite(dataset(turning().astype("float32")), tmp_path / "out", Recipe.from_dict([DELTA, TO_6D]), to=to)
    stored = json.loads(cli("inspect", tmp_path / "out", "--json").out)["fields"]["action"]["parts"]
    assert stored == {"tool": {"span": [0, 9], "pose": "rot6d_rows"}, "gripper": {"span": [9, 10]}}
    assert "tool [0, 9) pose rot6d_rows" in cli("inspect", tmp_path / "out").out
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    back = refold.open(tmp_path / "back")
    assert back.schema["action"].parts == dataset().schema["action"].parts
    np.testing.assert_allclose(back[0]["action"], turning()[1:], atol=1e-6)


def test_datasets_with_other_forms_are_neither_merged_nor_mixed(tmp_path, cli):
    sources = {"a": dataset(), "b": dataset(parts={"tool": {"span": [0, 7], "pose": "quat_wxyz"}})}
    with pytest.raises(UsageError, match="one form with `convert_rotation`"):
        refold.Loader(refold.Mixture(sources), Recipe(), batch_size=2)
    for name, source in sources.items():
        refold.rewrite(source, tmp_path / name, to="lerobot")
    merged = cli("run", tmp_path / "a", tmp_path / "b", tmp_path / "both")
    assert merged.status == 2 and "quat_wxyz in b" in merged.err


def test_the_loader_keeps_a_pose_whole_when_it_reorders_dimensions():
    recipe = Recipe.from_dict({"fields": {"action": {"parts": PARTS}}, "transforms": [TO_6D, {"normalize": "state"}]})
    recipe, order = recipe.fit(dataset(names=NAMES)), [7, 0, 1, 2, 6, 3, 4, 5]
    other = dataset(turning()[:, order], names=[NAMES[dim] for dim in order])
    with pytest.warns(refold.RefoldWarning, match="put in the order"):
        batch = next(iter(refold.Loader(other, recipe, batch_size=29, shuffle=False)))
    np.testing.assert_allclose(batch["action"], run(dataset(), TO_6D)["action"], atol=1e-6)


def test_check_finds_bad_quaternions_and_reports_errors_in_degrees(tmp_path, cli):
    def findings(source, *options):
        refold.rewrite(source, tmp_path / "data", to="lerobot", overwrite=True)
        found = json.loads(cli("check", tmp_path / "data", "--json", *options).out)["findings"]
        return {finding["code"]: finding for finding in found if finding["field"] == "action"}

    poses = turning()
    poses[10:, 3:7] *= -1
    poses[20, 3:7] *= 1.1
    found = findings(dataset(poses), "-t", json.dumps(TO_6D))
    assert (found["quaternion-sign-flip"]["frame"], found["quaternion-not-unit"]["frame"]) == (9, 19)
    words = found["round-trip-error"]["message"].split()
    assert float(words[words.index("degrees.") - 1]) < 1e-4, "a change of sign or length is no error"
    (tmp_path / "fix.yaml").write_text(f"prepare:\n- {found['quaternion-sign-flip']['fix']}")
    assert not [code for code in findings(dataset(poses), "--recipe", tmp_path / "fix.yaml") if "quaternion" in code]
    assert "pose: quat_xyzw" in findings(dataset(names=NAMES))["undeclared-quaternion"]["message"]


@pytest.mark.filterwarnings("ignore::refold.RefoldWarning")
def test_parts_are_read_from_modality_json_and_written_back(samples, tmp_path):
    folder = shutil.copytree(samples / "data/lerobot/gr00t_sim_v20", tmp_path / "gr00t", copy_function=shutil.copyfile)
    modality = json.loads((folder / "meta/modality.json").read_text())
    modality["action"]["neck"]["rotation_type"] = "axis_angle"
    modality["action"]["waist"]["rotation_type"] = "euler_angles_rpy"
    (folder / "meta/modality.json").write_text(json.dumps(modality))
    source = refold.open(folder, split="train[:1]")
    assert {"left_arm [0, 7)", "neck [19, 22) rotation rotvec", "waist [41, 44)"} < {*parts_after(source=source)}
    subtracted = source[0]["action"] - source[0]["observation.state"]
    np.testing.assert_array_equal(run(source, {"delta": ["action"]})["action"], subtracted)
    refold.rewrite(source, tmp_path / "out", Recipe.from_dict([TO_6D]))
    written = json.loads((tmp_path / "out/meta/modality.json").read_text())["action"]
    assert written["neck"] == {"start": 19, "end": 25, "rotation_type": "rotation_6d"}
    assert written["waist"] == {"start": 44, "end": 47, "rotation_type": "euler_angles_rpy"}


@pytest.mark.filterwarnings("ignore::refold.RefoldWarning")
def test_a_real_droid_episode_goes_to_scaled_tool_frame_chunks_and_back(samples):
    key, source = "observation.state.cartesian_position", refold.open(samples / "data/lerobot/droid_irregular_v30")
    recipe = {
        "fields": {key: {"role": "state", "parts": {"tool": {"span": [0, 6], "pose": "euler_extrinsic_xyz"}}}},
        "transforms": [
            {"select": [key]},
            "action_from_state",
            {"window": {"keys": ["action"], "future": 16}},
            {"delta": {"keys": ["action"], "frame": "tool"}},
            TO_6D,
            {"normalize": {"keys": ["action"], "method": "quantile", "clip": False}},
        ],
    }
    recipe, poses = Recipe.from_dict(recipe).fit(source), source[0][key]
    chunks = recipe.plan(source.schema).run(source[0])["action"].astype("float32")
    assert chunks.shape == (722, 16, 9) and np.abs(chunks).max() > 1
    _, trace = recipe.apply_batch([{key: pose} for pose in poses])
    following = np.minimum(np.arange(722)[:, None] + np.arange(1, 17), 721)
    np.testing.assert_allclose(recipe.invert({"action": chunks}, trace)["action"], poses[following], rtol=0, atol=1e-5)
