"""Rotations and relative poses, against upstream's recorded results and against SciPy."""

import json
from itertools import product

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import refold
from refold import Recipe
from refold.data.parts import COMPONENTS, FORMS
from refold.errors import DataError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")


@pytest.fixture(scope="module")
def vectors(samples):
    return json.loads((samples / "vectors/poses.json").read_text())


def written(rotation, form):
    """SciPy's numbers for rotations in one of our forms."""
    matrices = rotation.as_matrix()
    return {
        "quat_xyzw": lambda: rotation.as_quat(),
        "quat_wxyz": lambda: np.roll(rotation.as_quat(), 1, -1),
        "euler_extrinsic_xyz": lambda: rotation.as_euler("xyz"),
        "euler_intrinsic_xyz": lambda: rotation.as_euler("XYZ"),
        "rotvec": lambda: rotation.as_rotvec(),
        "matrix": lambda: matrices.reshape(-1, 9),
        "rot6d_rows": lambda: matrices[:, :2].reshape(-1, 6),
        "rot6d_columns": lambda: matrices.swapaxes(1, 2)[:, :2].reshape(-1, 6),
    }[form]()


def matrices_of(values, form):
    values = np.array(values, float).reshape(-1, len(COMPONENTS[form]))
    if form.startswith("rot6d"):
        rows = np.stack([values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])], 1)
        return rows if form == "rot6d_rows" else rows.swapaxes(1, 2)
    return {
        "quat_xyzw": lambda: Rotation.from_quat(values).as_matrix(),
        "quat_wxyz": lambda: Rotation.from_quat(np.roll(values, -1, -1)).as_matrix(),
        "euler_extrinsic_xyz": lambda: Rotation.from_euler("xyz", values).as_matrix(),
        "euler_intrinsic_xyz": lambda: Rotation.from_euler("XYZ", values).as_matrix(),
        "rotvec": lambda: Rotation.from_rotvec(values).as_matrix(),
        "matrix": lambda: values.reshape(-1, 3, 3),
    }[form]()


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def converter(source, target, part=None, **options):
    parts = {"wrist": {"span": [0, len(COMPONENTS[source])], "rotation": source, **(part or {})}}
    step = {"convert_rotation": {"keys": ["x"], "to": target, **options}}
    return Recipe.from_dict({"fields": {"x": {"parts": parts}}, "transforms": [step]})


def convert(values, source, target, part=None, **options):
    return converter(source, target, part, **options).apply({"x": np.array(values, float)})[0]["x"]


def pose(form, start=0, **more):
    return {"span": [start, start + 3 + len(COMPONENTS[form])], "pose": form, **more}


def relative(state, chunk, parts, state_parts=None, then=(), **options):
    """A chunk relative to a state, and the function that undoes that as a robot would."""
    chunk, state = np.array(chunk, float), np.array(state, float)
    episode = {"state": np.tile(state, (len(chunk), 1)), "action": chunk}
    recipe = Recipe.from_dict(
        {
            "fields": {"action": {"parts": parts}, "state": {"parts": state_parts or parts}},
            "transforms": [
                {"window": {"keys": ["action"], "future": len(chunk)}},
                {"delta": {"keys": ["action"], **options}},
                *then,
            ],
        }
    )
    dataset = refold.from_episodes([episode])
    recipe = recipe.fit(dataset)
    _, trace = recipe.apply({"state": state})
    forward = recipe.plan(dataset.schema).run(dataset[0])["action"][0]
    return forward, lambda output: recipe.invert({"action": np.array(output)}, trace)["action"]


def test_recorded_rotations(vectors):
    for case in vectors["rotations"]:
        for form in FORMS:
            expected = np.ravel(case[form.replace("intrinsic_xyz", "intrinsic_XYZ")])
            found = convert(case["quat_xyzw"], "quat_xyzw", form)
            close(matrices_of(found, form)[0], case["matrix"])
            if form in ("matrix", "rot6d_rows", "rot6d_columns") or case["unique"].get(form):
                close(found, expected)
            if "gimbal" not in case["name"] or form != "euler_intrinsic_xyz":
                close(convert(expected, form, "matrix"), np.ravel(case["matrix"]))
        close(convert(case["lerobot_euler"], "euler_extrinsic_xyz", "matrix"), np.ravel(case["matrix"]))
        if case["name"] != "not unit length":  # LIBERO does not normalise.
            close(convert(case["quat_xyzw"], "quat_xyzw", "rotvec", unfolded=True), case["libero_axis_angle"], 1e-5)
    for case in vectors["from_euler"]:
        close(convert(case["euler"], "euler_extrinsic_xyz", "matrix"), np.ravel(case["extrinsic_xyz"]))
        close(convert(case["euler"], "euler_intrinsic_xyz", "matrix"), np.ravel(case["intrinsic_XYZ"]))


def test_recorded_outputs_of_policies(vectors):
    def invert(values, form, target):
        recipe = converter(target, form)
        _, trace = recipe.apply({"x": written(Rotation.identity(1), target)[0]})
        return recipe.invert({"x": np.array(values)}, trace)["x"]

    for case in vectors["from_6d"]:
        if case["name"] == "zeros":
            for form in ("rot6d_rows", "rot6d_columns"):
                with pytest.raises(DataError, match=r"'wrist', \[0, 0, 0, 0, 0, 0\] .* rotation"):
                    invert(case["rot6d"], form, "matrix")
            continue
        close(invert(case["rot6d"], "rot6d_rows", "matrix"), np.ravel(case["rows"]))
        close(invert(case["rot6d"], "rot6d_rows", "matrix"), np.ravel(case["rows_gr00t"]))
        tolerance = 5e-3 if case["name"] == "nearly parallel" else 1e-3
        close(invert(case["rot6d"], "rot6d_columns", "rotvec"), case["columns_rotvec"], tolerance)


@pytest.mark.parametrize("kind", ["tool", "base", "base_stepwise"])
def test_recorded_relative_poses(vectors, kind):
    options = {"frame": kind[:4], "stepwise": kind.endswith("stepwise")}
    to_6d = [{"convert_rotation": {"keys": ["action"], "to": "rot6d_rows"}}]
    for case in vectors["relative"]:
        expected = case[kind]
        for suffix, form in {"": "quat_xyzw", "_euler": "euler_extrinsic_xyz", "_9d": "rot6d_rows"}.items():
            state, chunk = case[f"state{suffix}"], case[f"chunk{suffix}"]
            forward, invert = relative(state, chunk, {"tool": pose(form)}, then=to_6d, **options)
            close(forward, expected["forward"])
            poses, wanted = invert(expected["predicted"]), np.array(expected["inverse"])
            close(poses[:, :3], wanted[:, :3])
            close(matrices_of(poses[:, 3:], form), matrices_of(wanted[:, 3:], "rot6d_rows"))
        if kind == "tool":
            close(poses, expected["inverse_gr00t"], 1e-5)
            close(forward, case["droid"]["wrist"], 1e-5)


@pytest.mark.filterwarnings("ignore:.*number by number")
def test_recorded_differences_of_euler_angles(vectors):
    form = "euler_extrinsic_xyz"
    for case in vectors["relative"]:
        given = case["state_euler"], case["chunk_euler"], {"tool": pose(form)}
        forward, invert = relative(*given, frame="base")
        for found, expected in ((forward, "forward"), (invert(case["droid"]["forward"]), "inverse")):
            expected = np.array(case["droid"][expected])
            close(found[:, :3], expected[:, :3])
            close(matrices_of(found[:, 3:], form), matrices_of(expected[:, 3:], form))
        close(relative(*given)[0], case["subtracted"])
        close(relative(*given, stepwise=True)[0], case["bridge_relabelled"], 1e-5)


def hard_rotations():
    """Any, tiny ones, those near half a turn, and those in and near either convention's gimbal lock."""
    rng = np.random.default_rng(0)
    offsets = np.repeat([0, 1e-12, -1e-9, 1e-6, -1e-6, 1e-3], 4)[:, None]
    axes = Rotation.random(len(offsets), rng).apply([1, 0, 0])
    angles = rng.uniform(-np.pi, np.pi, (len(offsets), 3))
    angles[:, 1:2] = np.pi / 2 * rng.choice([-1, 1], offsets.shape) + offsets
    special = [Rotation.from_rotvec(axes * (turn + offsets)) for turn in (0, np.pi)]
    locked = [Rotation.from_euler(order, angles) for order in ("xyz", "XYZ")]
    return Rotation.concatenate([Rotation.random(100, rng), *special, *locked, Rotation.from_quat(np.eye(4))])


@pytest.mark.parametrize(("source", "target"), list(product(FORMS, FORMS)))
def test_every_pair_of_forms_agrees_with_scipy(source, target):
    rotations, recipe = hard_rotations(), converter(source, target)
    given = written(rotations, source)
    outputs, trace = recipe.apply({"x": given})
    close(matrices_of(outputs["x"], target), matrices_of(given, source))
    close(matrices_of(recipe.invert(outputs, trace)["x"], source), matrices_of(given, source))
    found, expected = outputs["x"][:100], written(rotations[:100], target)
    close(found * np.sign((found * expected).sum(1, keepdims=True)) if "quat" in target else found, expected)


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("quat_xyzw", [0, 0, 0, 0]),
        ("rot6d_rows", [1, 2, 3, 2, 4, 6]),
        ("rot6d_columns", [1, 0, 0, 0, 0, 0]),
        ("matrix", [0] * 9),
        ("matrix", [1, 0, 0, 0, 1, 0, 0, 0, -1]),
        ("rotvec", [0, np.nan, 0]),
        ("euler_intrinsic_xyz", [0, np.inf, 0]),
    ],
)
def test_numbers_that_mean_no_rotation_are_refused(form, values):
    with pytest.raises(DataError, match="in the part 'wrist', .* rotation"):
        convert(values, form, "quat_wxyz")


def test_a_noisy_matrix_becomes_the_nearest_rotation():
    rng = np.random.default_rng(1)
    noisy = Rotation.random(20, rng).as_matrix() + rng.normal(0, 0.1, (20, 3, 3))
    nearest = [Rotation.align_vectors(matrix.T, np.eye(3))[0].as_matrix() for matrix in noisy]
    close(convert(noisy.reshape(-1, 9), "matrix", "matrix"), np.reshape(nearest, (-1, 9)))


def test_degrees_on_either_side():
    close(convert([0, 0, 90], "euler_extrinsic_xyz", "rotvec", {"unit": "degrees"}), [0, 0, np.pi / 2])
    close(convert([0, 0, np.pi / 2], "rotvec", "euler_intrinsic_xyz", unit="degrees"), [0, 0, 90])


def two_arms(rotations, positions, grippers, form):
    arms = [[positions[:, arm], written(rotations[arm], form), grippers[:, arm, None]] for arm in range(2)]
    width = 4 + len(COMPONENTS[form])
    parts = {"left": pose(form), "right": pose(form, width), "left_grip": {"span": width - 1}}
    return np.hstack([*arms[0], *arms[1]]), parts


@pytest.mark.parametrize(("frame", "stepwise"), list(product(["tool", "base"], [False, True])))
def test_two_arms_against_a_state_in_another_form(frame, stepwise):
    rng = np.random.default_rng(2)
    rotations = [Rotation.random(12, rng) for _ in range(2)]
    positions, grippers = rng.normal(size=(12, 2, 3)), rng.random((12, 2))
    states, state_parts = two_arms(rotations, positions, grippers, "quat_wxyz")
    actions, parts = two_arms(rotations, positions, grippers, "rotvec")
    forward, invert = relative(states[0], actions[1:], parts, state_parts, frame=frame, stepwise=stepwise)
    before = np.arange(11) if stepwise else np.zeros(11, int)
    for arm, found in enumerate(np.hsplit(forward, 2)):
        back, move = rotations[arm][before].inv(), positions[1:, arm] - positions[before, arm]
        close(found[:, :3], back.apply(move) if frame == "tool" else move)
        close(found[:, 3:6], (back * rotations[arm][1:] if frame == "tool" else rotations[arm][1:] * back).as_rotvec())
        close(found[:, 6], grippers[1:, arm] - grippers[before, arm])
    close(invert(forward), actions[1:])
    close(invert(forward[:5]), actions[1:6])
    close(invert(forward[0]), actions[1])


@pytest.mark.parametrize("form", FORMS)
def test_a_tool_frame_action_stays_when_the_scene_moves(form):
    rng = np.random.default_rng(3)
    rotations, positions, scene = Rotation.random(9, rng), rng.normal(size=(9, 3)), Rotation.random(None, rng)
    here = np.hstack([positions, written(rotations, form)])
    there = np.hstack([scene.apply(positions) + rng.normal(size=3), written(scene * rotations, form)])
    tool, base = (
        [relative(poses[0], poses[1:], {"tool": pose(form)}, frame=frame)[0] for poses in (here, there)]
        for frame in ("tool", "base")
    )
    close(*tool)
    assert np.abs(base[0] - base[1]).max() > 0.1


@pytest.mark.parametrize(
    ("state_parts", "options", "message"),
    [
        ({"hand": pose("rotvec")}, {}, "no pose or rotation called 'tool'. It has hand"),
        ({"tool": {"span": [3, 6], "rotation": "rotvec"}}, {}, "no position in the state"),
        ({"tool": pose("rotvec")}, {"skip": [0]}, "only some of the part 'tool'"),
        ({"tool": pose("quat_xyzw")}, {}, "nothing says which dimensions of 'state' go with 6"),
    ],
)
def test_poses_that_do_not_pair_are_refused(state_parts, options, message):
    with pytest.raises(UsageError, match=message):
        relative(np.ones(7), np.ones((2, 7)), {"tool": pose("rotvec")}, state_parts, frame="tool", **options)


def test_a_large_batch_gives_what_each_sample_does():
    rng = np.random.default_rng(4)
    samples = [{"state": rng.normal(size=7), "action": rng.normal(size=(50, 7))} for _ in range(120)]
    steps = [
        {"delta": {"keys": ["action"], "frame": "tool"}},
        {"convert_rotation": {"keys": ["action"], "to": "rotvec"}},
    ]
    stated = {"shape": [7], "parts": {"tool": pose("quat_xyzw")}}
    recipe = Recipe.from_dict({"fields": {"state": stated, "action": stated}, "transforms": steps})
    outputs, trace = recipe.apply_batch(samples)
    close(outputs["action"], [recipe.apply(sample)[0]["action"] for sample in samples])
    close(recipe.invert(outputs, trace)["action"][..., :3], [sample["action"][:, :3] for sample in samples])
