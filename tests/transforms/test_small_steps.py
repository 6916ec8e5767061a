"""rescale, clip, select_dims and absolute_gripper."""

import numpy as np
import pytest
import yaml

import refold
from refold.errors import UsageError
from refold.testing import check_transform
from tests.support import recipe, run_steps

NAMES = ["shoulder", "elbow", "wrist", "gripper"]
VALUES = np.float32(np.random.default_rng(0).normal(0, 50, (6, 4)))


def dataset(values=VALUES, **spec):
    return refold.from_episodes([{"action": values, "state": values}], fps=10, fields={"action": spec})


def through(name, options, source=None):
    """The action's field and values after the step, and the values after its inverse."""
    source = source or dataset(names=NAMES, unit="degrees")
    step = {name: {"keys": ["action"], **options}}
    (episode,) = run_steps(source, step)
    fitted = recipe(step).fit(source)
    _, trace = fitted.apply({"state": source[0]["state"][0]})
    return episode.schema["action"], episode["action"], fitted.invert({"action": episode["action"]}, trace)["action"]


@pytest.mark.parametrize(
    ("options", "expected", "unit"),
    [
        ({"from": "degrees", "to": "radians"}, np.radians(VALUES), "radians"),
        (
            {"from": "degrees", "to": "radians", "skip": ["gripper"]},
            np.c_[np.radians(VALUES[:, :3]), VALUES[:, 3]],
            None,
        ),
        ({"dims": [-1], "scale": -1, "offset": 1}, np.c_[VALUES[:, :3], 1 - VALUES[:, 3]], None),
        ({"from": [100, 20], "to": [-1, 1]}, (60 - VALUES) / 40, None),
        ({"dims": ["wrist", 0], "scale": [2, 3], "unit": "ticks"}, VALUES * [3, 1, 2, 1], "ticks"),
    ],
)
def test_rescale(options, expected, unit):
    field, values, restored = through("rescale", options)
    np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(restored, VALUES, atol=2e-5)
    assert (field.unit, field.dtype, field.names) == (unit, "float32", tuple(NAMES))


def test_rescaled_integers_come_back_as_they_were():
    ticks = np.arange(0, 4096, 5, dtype=np.int16)
    _, values, restored = through("rescale", {"from": [0, 4095], "to": [0, 1]}, dataset(ticks))
    np.testing.assert_allclose(values, ticks / 4095, rtol=1e-6)
    np.testing.assert_array_equal(restored, ticks, strict=True)


def test_parts_are_chosen_by_name_and_keep_a_true_unit():
    values = np.c_[VALUES, VALUES[:, :3]]
    parts = {"tool": {"span": [0, 6], "pose": "euler_extrinsic_xyz", "unit": "degrees"}, "grip": {"span": [6, 7]}}
    source = dataset(values, parts=parts)
    field, _, _ = through("rescale", {"dims": [3, 4, 5], "from": "degrees", "to": "radians"}, source)
    assert [(part.form, part.unit) for part in field.parts] == [("euler_extrinsic_xyz", None), (None, None)]
    assert through("rescale", {"dims": ["grip"], "scale": 2}, source)[0].parts[0].unit == "degrees"
    for dims, complaint in [(["tool"], "not all of the part"), ([3], "neither all in degrees")]:
        with pytest.raises(UsageError, match=complaint):
            through("rescale", {"dims": dims, "from": "degrees", "to": "radians"}, source)
    field, picked, _ = through("select_dims", {"dims": ["grip", "tool"]}, source)
    np.testing.assert_array_equal(picked, np.roll(values, 1, axis=1))
    assert [(part.name, part.span) for part in field.parts] == [("grip", (0, 1)), ("tool", (1, 7))]


def test_clip():
    _, values, restored = through("clip", {"dims": ["gripper", "elbow"], "min": [0, -10], "max": 20})
    np.testing.assert_array_equal(values, np.clip(VALUES, [-np.inf, -10, -np.inf, 0], [np.inf, 20, np.inf, 20]))
    np.testing.assert_array_equal(restored, values)
    assert through("clip", {"min": 0.5}, dataset(np.array([-3, 2**60 + 1])))[1].tolist() == [1, 2**60 + 1]
    for clip_inverse, command in [(False, 9), (True, 1)]:
        served = recipe({"clip": {"keys": ["action"], "max": 1, "clip_inverse": clip_inverse}})
        assert served.invert({"action": [9.0]}, served.apply({"state": VALUES[0]})[1])["action"] == command


def test_check_counts_what_is_clipped(cli, tmp_path):
    refold.rewrite(dataset(), tmp_path / "data", to="rlds")
    result = cli("check", tmp_path / "data", "-t", "clip: {keys: [action], dims: [0, 1], min: 0}")
    assert f"clips {100 * (VALUES[:, :2] < 0).sum() / VALUES.size:.3g}%" in result.out


def test_select_dims_reorders_and_picks():
    field, values, restored = through("select_dims", {"dims": ["gripper", "shoulder", "elbow", 2]})
    assert field.names == ("gripper", "shoulder", "elbow", "wrist")
    np.testing.assert_array_equal(values, VALUES[:, [3, 0, 1, 2]])
    np.testing.assert_array_equal(restored, VALUES)
    field, values, restored = through("select_dims", {"dims": [-1, 1], "fill": 0})
    np.testing.assert_array_equal(values, VALUES[:, [3, 1]])
    np.testing.assert_array_equal(restored, VALUES * [0, 1, 0, 1])
    with pytest.raises(UsageError, match="the rest of action"):
        through("select_dims", {"dims": [1]})


def held_states(commands):
    given = [command < 0 for command in commands if abs(command) > 0.1]
    is_open, states = not given[0] if given else True, []
    for command in commands:
        is_open = command < 0 if abs(command) > 0.1 else is_open
        states.append(float(is_open))
    return states


@pytest.mark.parametrize("commands", [[0, 0, 1, 0, -0.5, 0.05, 1], [0.1, -1, 0, -1, 0.1], [0, -0.1], [1], [-1, 1]])
def test_absolute_gripper(commands):
    other = np.linspace(-1, 1, len(commands))
    _, values, restored = through("absolute_gripper", {"dims": [1]}, dataset(np.float32([other, commands]).T))
    np.testing.assert_array_equal(values, np.float32([other, held_states(commands)]).T)
    assert held_states(restored[:, 1]) == held_states(commands)
    np.testing.assert_array_equal(restored[:, 0], values[:, 0])


@pytest.mark.parametrize(
    "step",
    [
        "rescale: {keys: [action, reward], scale: 0.5, offset: 2}",
        "clip: {keys: [action, reward], min: -1, max: 0.5}",
        "select_dims: {keys: [action], dims: [6, 0, 1]}",
        "select_dims: {keys: [action], dims: [6, 0, 1], fill: 0}",
        "absolute_gripper: {keys: [action, reward], dims: [-1]}",
    ],
)
def test_contract(step):
    check_transform(yaml.safe_load(step))


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("rescale", {}, "change nothing"),
        ("rescale", {"scale": 0}, "could not be undone"),
        ("rescale", {"scale": [1, 2]}, "has 2 numbers"),
        ("rescale", {"from": "mm", "to": "radians"}, "both be angles"),
        ("rescale", {"from": "radians", "to": "degrees"}, "in degrees already"),
        ("clip", {"min": 1, "max": 0}, "lies between"),
        ("select_dims", {"dims": [3, "gripper"]}, "twice"),
        ("absolute_gripper", {}, "which is the gripper"),
    ],
)
def test_refusals(name, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        through(name, options)
