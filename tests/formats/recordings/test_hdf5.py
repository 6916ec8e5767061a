import json

import h5py
import numpy as np
import pytest

import refold
from refold import RefoldError, RefoldWarning
from refold.testing import check_format
from tests.numbered import number_in
from tests.recorded import encoded, numbers, picture, write_aloha, write_demos, write_robotwin
from tests.support import contents

HIGH = "observations/images/cam_high"


def aloha(folder, compress=False, count=3):
    for number in range(count):
        write_aloha(folder / f"episode_{number}.hdf5", 10 * number, 4 + number % 3, compress)
    return folder


def shown(episode, key):
    return [number_in(own) for own in episode[key]]


def roles(dataset):
    return {key: field.role for key, field in dataset.schema.items() if field.role}


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_is_counted_in_order_and_in_true_colours(tmp_path, compress):
    source = aloha(tmp_path / "aloha", compress, 12)
    dataset = refold.open(source)
    assert (dataset.schema.fps, roles(dataset)) == (50, {"action": "action", "observations/qpos": "state"})
    for number, episode in enumerate(dataset):
        assert shown(episode, HIGH) == [10 * number + t for t in range(4 + number % 3)]
        np.testing.assert_array_equal(episode["action"], numbers(10 * number, len(episode), 14))
    check_format("hdf5", source)


def test_swapped_jpegs_are_told_of_and_can_be_taken_as_they_are(tmp_path):
    source = aloha(tmp_path / "aloha", True)
    with pytest.warns(RefoldWarning, match="red and blue swapped.*swapped_jpeg=false"):
        refold.open(source)
    as_stored = refold.open(source, swapped_jpeg=False)
    assert number_in(as_stored[1][HIGH][0][..., ::-1]) == 10
    refold.rewrite(as_stored, tmp_path / "rlds", to="rlds")
    assert encoded(picture(10)[..., ::-1]) in b"".join(contents(tmp_path / "rlds").values())


def test_robomimic_has_its_rate_splits_and_rotations(tmp_path):
    with h5py.File(write_demos(tmp_path / "demos.hdf5"), "a") as file:
        file["mask/train"] = np.array([f"demo_{n}" for n in range(12) if n != 10], "S")
        file["mask/valid"], file["mask/20_percent"] = np.array(["demo_10"], "S"), np.array(["demo_2"], "S")
    dataset = refold.open(tmp_path / "demos.hdf5")
    assert (dataset.splits, dataset.schema.fps) == ({"train": 11, "valid": 1}, 20)
    assert [shown(episode, "obs/agentview_image")[0] for episode in dataset] == [*range(0, 100, 10), 110, 100]
    assert [bool(episode["episode/mask/20_percent"]) for episode in dataset] == [n == 2 for n in range(12)]
    assert dataset.schema["obs/robot0_eef_quat"].parts[0].form == "quat_xyzw"


def test_libero_and_robocasa_have_instructions_and_libero_is_upside_down(tmp_path):
    about = {"problem_info": json.dumps({"language_instruction": "open the drawer"})}
    with pytest.warns(RefoldWarning, match="upside down.*flip: {axis: vertical}.*rotate: {degrees: 180}"):
        libero = refold.open(write_demos(tmp_path / "libero.hdf5", 2, about, camera="agentview_rgb"))
    casa = refold.open(write_demos(tmp_path / "casa.hdf5", 2, of_demo={"ep_meta": json.dumps({"lang": "shut it"})}))
    for dataset, text in ((libero, "open the drawer"), (casa, "shut it")):
        refold.rewrite(dataset, tmp_path / text, to="lerobot")
        assert set(refold.open(tmp_path / text)[1]["task"]) == {text}
    for step in ({"flip": {"axis": "vertical"}}, {"rotate": {"degrees": 180}}):
        refold.Recipe.from_dict([step]).plan(libero.schema)


@pytest.mark.parametrize(("version", "form"), [(0, "quat_wxyz"), (1, "quat_xyzw")])
def test_isaac_labs_quaternions_depend_on_its_version(tmp_path, version, form):
    arguments = {"env_args": json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})}
    with h5py.File(write_demos(tmp_path / "isaac.hdf5", 2, arguments, {"success": True}), "a") as file:
        file.attrs["format_version"] = version
    dataset = refold.open(tmp_path / "isaac.hdf5")
    assert (dataset.schema.fps, dataset.schema["obs/robot0_eef_quat"].parts[0].form) == (20, form)
    assert roles(dataset)["episode/success"] == "success"


def test_robotwin_has_swapped_jpegs_as_strings_and_instructions_beside(tmp_path):
    dataset = refold.open(write_robotwin(tmp_path / "task"), fps=15)
    assert shown(dataset[1], "observation/head_camera/rgb") == [9, 10, 11]
    refold.rewrite(dataset, tmp_path / "out", refold.Recipe.from_dict(["action_from_state"]), to="lerobot")
    episode = refold.open(tmp_path / "out")[1]
    assert episode["task"][0] == "lift 1"
    np.testing.assert_array_equal(episode["action"][0], episode["observation.state"][1])


def test_an_unknown_layout_asks_for_its_pattern_and_keeps_everything(tmp_path):
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file.attrs["operator_id"] = 7
        for n in (10, 2):
            take = file.create_group(f"runs/take{n}")
            take.attrs.update(note="für später", gains=[1.5, 2.5])
            take["q"], take["calibration"], take["mode"] = numbers(n, 6, 2), np.eye(3), [b"a"] * 6
            take["log"] = np.array([(t, t / 2) for t in range(6)], [("tick", ">i4"), ("force", "f4")])
    with pytest.raises(RefoldError, match=r"--read 'episodes=runs/take\*'"):
        refold.open(tmp_path / "own.h5")
    first, _ = refold.open(tmp_path / "own.h5", episodes="runs/take*")
    assert (first["q"][0, 0], first["episode/note"], first["episode/operator_id"]) == (2, "für später", 7)
    assert (first["log/tick"].tolist(), list(first["mode"])) == ([*range(6)], ["a"] * 6)
    assert (first["episode/gains"].tolist(), first["episode/calibration"].shape) == ([1.5, 2.5], (3, 3))


@pytest.mark.parametrize("position", [0, 1])
def test_a_cut_file_names_itself_and_can_be_skipped(cli, tmp_path, position):
    file = aloha(tmp_path / "aloha") / f"episode_{position}.hdf5"
    file.write_bytes(file.read_bytes()[:9000])
    failed = cli("run", file.parent, tmp_path / "out", "--to", "rlds")
    assert failed.status and file.name in failed.err
    assert cli("run", file.parent, tmp_path / "rest", "--to", "rlds", "--skip-bad").status == 0
    assert [episode["action"][0, 0] for episode in refold.open(tmp_path / "rest")] == [10 - 10 * position, 20]


def test_an_array_that_is_short_or_only_in_a_later_file_is_not_passed_over(tmp_path):
    source = aloha(tmp_path / "aloha", count=5)
    with h5py.File(source / "episode_1.hdf5", "a") as file:
        file["base_action"] = numbers(0, 5, 2)
    with pytest.raises(RefoldError, match="base_action.*survey=all"):
        refold.open(source, survey=2)[1]
    with pytest.warns(RefoldWarning, match="only some episodes have base_action"):
        assert [bool(own["episode/has/base_action"]) for own in refold.open(source)] == [False, True, *[False] * 3]
    with h5py.File(source / "episode_3.hdf5", "a") as file:
        del file[HIGH]
    with pytest.raises(RefoldError, match="episode_3.hdf5.*cam_high.*it is missing"):
        refold.open(source)[3][HIGH]
    with h5py.File(source / "episode_2.hdf5", "a") as file:
        del file["observations/qvel"]
        file["observations/qvel"] = numbers(0, 3, 14)
    with pytest.raises(RefoldError, match="episode_2.hdf5.*3 rows, where the episode needs 6"):
        refold.open(source, skip="base_action")[2]["observations/qvel"]


@pytest.mark.parametrize("how", ["link", "virtual", "raw"])
def test_nothing_is_read_from_outside_the_dataset(tmp_path, how):
    outside = write_aloha(tmp_path / "outside.hdf5")
    with h5py.File(write_aloha(tmp_path / "dataset/episode_0.hdf5"), "a") as file:
        if how == "link":
            file["other"] = h5py.ExternalLink("../outside.hdf5", "action")
        elif how == "virtual":
            layout = h5py.VirtualLayout((5, 14), "f4")
            layout[:] = h5py.VirtualSource(str(outside), "action", (5, 14))
            file.create_virtual_dataset("other", layout)
        else:
            file.create_dataset("other", (5, 4), "u1", external=[(str(outside), 0, 20)])
    with pytest.raises(RefoldError, match="not followed"):
        refold.open(tmp_path / "dataset")
    assert len(refold.open(tmp_path / "dataset", skip="other")[0]) == 5


def test_a_shape_past_the_limits_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("action", (10**12, 7), "f4", chunks=(10, 7))
    with pytest.raises(RefoldError, match="past the limit"):
        refold.open(tmp_path / "huge.h5")


def test_it_is_a_source_only(cli, tmp_path):
    result = cli("run", aloha(tmp_path / "aloha"), tmp_path / "out")
    assert result.status and "--to" in result.err


@pytest.mark.parametrize("to", ["lerobot", "rlds"])
def test_a_suite_whose_scenes_differ_keeps_each_simulator_state(tmp_path, to):
    (tmp_path / "suite").mkdir()
    for width in (5, 8):
        with h5py.File(write_demos(tmp_path / f"suite/task{width}.hdf5", 1), "a") as file:
            file["data/demo_0/states"] = numbers(0, 3, width)
    refold.rewrite(tmp_path / "suite", tmp_path / "out", to=to)
    for episode, width in zip(refold.open(tmp_path / "out"), (5, 8), strict=True):
        np.testing.assert_array_equal(episode["episode/states"], numbers(0, 3, width))


def test_a_file_at_another_rate_is_refused(tmp_path):
    for number, rate in enumerate((20, 10)):
        write_demos(tmp_path / f"{number}.hdf5", 1, {"env_args": json.dumps({"env_kwargs": {"control_freq": rate}})})
    with pytest.raises(RefoldError, match="1.hdf5.*its frame rate is 10"):
        list(refold.open(tmp_path))


@pytest.mark.parametrize(
    "keys",
    [("action/joint_position", "observation/joint_positions"), ("master/joint_position", "puppet/joint_position")],
)
def test_a_commanded_position_is_never_taken_for_the_state(tmp_path, keys):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        file.update(dict.fromkeys(keys, numbers(0, 3, 7)))
    assert roles(refold.open(tmp_path / "trajectory.h5")) == dict(zip(keys, ("action", "state"), strict=True))
