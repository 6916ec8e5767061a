"""`delta`, `binarize`, `discretize`, `concat`, `slice` and `pad_dims`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold import DataError, Field, UsageError
from refold.testing import check_transform, make_dataset
from tests.actions import CHUNK, robot, there_and_back
from tests.support import recipe, run_steps

STATE = "observation/state"
OPENVLA = {"keys": "action", "range": [-1, 1], "bins": 255, "above": "token", "first_id": 31999, "descending": True}


def f32(values):
    return np.array(values, "float32")


@pytest.mark.parametrize(
    "step",
    [
        {"delta": {"keys": "action", "skip": [-1], "wrap": [3, 4]}},
        {"delta": {"keys": "reward", "state_dims": [2]}},
        {"binarize": {"keys": ["action", "reward"]}},
        {"binarize": {"keys": ["action", "reward"], "method": "settled", "dims": [-1]}},
        {"discretize": {"keys": ["action", "reward"]}},
        {"discretize": {"keys": "action", "method": "quantile", "bins": 5, "first_id": 7}},
        {"discretize": {**OPENVLA, "range": [-9, 9]}},
        {"concat": {"keys": ["reward", "action", "episode/success"], "into": "action"}},
        {"concat": {"keys": ["action", STATE], "into": "both", "keep": True}},
        {"slice": {"key": "action", "into": {"arm": [0, 6], "gripper": -1}}},
        {"slice": {"key": "action", "into": {"action": [None, 3], "yaw": 5}}},
        {"slice": {"key": "action", "into": {"arm": [0, 6]}, "keep": True}},
        {"pad_dims": {"keys": ["action", "reward"], "width": 32, "add_mask": True}},
    ],
    ids=str,
)
def test_contract(step):
    check_transform(step)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"delta": "reward"}, "1 dimensions and 'observation/state' has 7"),
        ({"delta": STATE}, "less itself"),
        ({"delta": {"keys": "action", "state_dims": [0]}}, "Give 7"),
        ({"delta": {"keys": "action", "dims": [0], "wrap": [1]}}, "not treated"),
        ({"binarize": {"keys": "action", "between": [0.1, 0.9]}}, "`between` with `method: settled`"),
        ({"discretize": {"keys": "action", "descending": True}}, "at least 255"),
        ({"concat": {"keys": ["reward", STATE], "into": "action"}}, "exists already"),
        ({"slice": {"key": "action", "into": {"a": [3, 9]}}}, "has 7 dimensions"),
        ({"slice": {"key": "action", "into": {"reward": 0}}}, "exists already"),
        ({"pad_dims": {"keys": "action", "width": 6}}, "wider than 6"),
    ],
)
def test_bad_options(step, message):
    with pytest.raises(UsageError, match=message):
        recipe(step).fit(make_dataset())


def test_delta_takes_the_last_observed_state_from_every_step():
    dataset = robot([[[10, 1], [20, 0], [30, 1]]], [[[1, 5, 5], [2, 5, 5], [3, 5, 5]]])
    steps = CHUNK, {"window": {"keys": STATE, "history": 1}}, {"delta": {"keys": "action", "mask": [True, False]}}
    assert run_steps(dataset, *steps)[0]["action"][1].tolist() == [[18, 0], [28, 1], [28, 1]]


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("lead", [(), (1,), (50,), (2, 3)])
def test_delta_inverts_any_horizon_of_an_absent_action(fitted, lead):
    relative = recipe({"delta": {"keys": "action", "skip": [-1]}})
    relative = relative.fit(robot([[[0, 0]]], [[[0, 0]]])) if fitted else relative
    state = f32([5, 7])
    _, trace = relative.apply({STATE: state})
    state[:] = 0  # The robot's buffer moves on.
    np.testing.assert_array_equal(
        relative.invert({"action": np.ones((*lead, 2))}, trace)["action"], np.full((*lead, 2), [6, 1])
    )
    _, trace = relative.apply_batch([{STATE: f32([5, 7])}, {STATE: f32([8, 7])}])
    restored = relative.invert({"action": np.ones((2, *lead, 2))}, trace)["action"]
    assert [np.unique(sample[..., 0]).tolist() for sample in restored] == [[6], [9]]


def test_delta_wraps_only_the_angles():
    wrapping = recipe({"delta": {"keys": "action", "wrap": [1], "angle_range": [0, 360]}})
    coded, trace = wrapping.apply({"action": f32([350, 350]), STATE: f32([10, 10])})
    assert coded["action"].tolist() == [340, -20]
    assert wrapping.invert(coded, trace)["action"].tolist() == [350, 350]


@given(seed=st.integers(0, 2**32), mask=st.lists(st.booleans(), min_size=3, max_size=3), wrap=st.booleans())
def test_delta_loses_only_rounding(seed, mask, wrap):
    rng = np.random.default_rng(seed)
    actions, states = f32(rng.uniform(-np.pi, np.pi, (2, 20, 3)) * (1 if wrap else 10 ** rng.uniform(-4, 4, 3)))
    relative = recipe({"delta": {"keys": "action", "mask": mask, "wrap": wrap}})
    batch, trace = relative.apply_batch([{"action": a, STATE: s} for a, s in zip(actions, states, strict=True)])
    assert not wrap or np.abs(batch["action"]).max() <= f32(np.pi)
    error = np.abs(relative.invert(batch, trace)["action"] - actions)
    assert (error <= 2**-23 * (np.abs(actions) + np.abs(states)) * mask).all()


def test_delta_refuses_a_state_that_is_not_finite():
    relative = recipe({"delta": "action"})
    with pytest.raises(DataError, match="'action'.*'observation/state' holds NaN"):
        relative.invert({"action": np.zeros(1)}, relative.apply({STATE: f32([np.nan])})[1])


def test_binarize_by_threshold():
    assert recipe({"binarize": "g"}).apply({"g": f32([0.5, 0.51, -1, 3])})[0]["g"].tolist() == [0, 1, 0, 1]
    with pytest.raises(DataError, match="'g'.*nan"):
        recipe({"binarize": "g"}).apply({"g": f32([np.nan])})


@given(st.lists(st.sampled_from([0, 0.04, 0.05, 0.5, 0.95, 0.96, 1]), min_size=1, max_size=12))
def test_binarize_takes_the_next_settled_state(gripper):
    expected, state = [], gripper[-1]
    for value in reversed(gripper):
        state = 1 if value > 0.95 else 0 if value < 0.05 else state
        expected.insert(0, [0.5, state])
    step = {"binarize": {"keys": "action", "method": "settled", "dims": [-1]}}
    (episode,) = run_steps(robot([[[0.5, value] for value in gripper]]), step)
    np.testing.assert_array_equal(episode["action"], f32(expected))
    np.testing.assert_array_equal(episode.frame(0)["action"], f32(expected[0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_discretize_gives_openvlas_ids(dtype):
    edges, tokens = np.linspace(-1, 1, 256), recipe({"discretize": OPENVLA})
    values = np.concatenate([[-1, 0, 1], edges, np.linspace(-1.2, 1.2, 5000)]).astype(dtype)
    coded, trace = tokens.apply({"action": values})
    digits = np.digitize(values.clip(-1, 1), edges)
    assert coded["action"][:3].tolist() == [31999, 31872, 31744]
    np.testing.assert_array_equal(coded["action"], 32000 - digits)
    midpoints = ((edges[:-1] + edges[1:]) / 2).astype(dtype)
    np.testing.assert_array_equal(tokens.invert(coded, trace)["action"], midpoints[(digits - 1).clip(0, 254)])


def test_discretize_gives_pi05s_state():
    values = np.concatenate([[-1.01, -1, 1, 2], np.linspace(-1, 1, 1025)])
    coded = recipe({"discretize": {"keys": "s", "range": [-1, 1], "below": "token"}}).apply({"s": values})[0]["s"]
    assert coded[:4].tolist() == [-1, 0, 255, 255]
    np.testing.assert_array_equal(coded, np.digitize(values, np.linspace(-1, 1, 257)[:-1]) - 1)


def test_quantile_bins_are_equally_full_and_keep_a_gripper_exact():
    rng = np.random.default_rng(0)
    actions = f32(np.stack([rng.exponential(size=800), rng.random(800) < 0.3, np.full(800, 2)], 1))
    fitted = recipe({"discretize": {"keys": "action", "method": "quantile", "bins": 8}}).fit(robot([actions]))
    ids, restored = there_and_back(fitted, actions)
    assert np.bincount(ids[:, 0]).tolist() == [100] * 8
    np.testing.assert_array_equal(restored[:, 1:], actions[:, 1:])


@given(seed=st.integers(0, 2**32), method=st.sampled_from(["uniform", "quantile"]), bins=st.integers(1, 300))
def test_discretize_meets_its_bound(seed, method, bins):
    rng = np.random.default_rng(seed)
    actions = f32(rng.normal(size=(40, 3)) * 10 ** rng.uniform(-3, 3, 3) * rng.choice([0, 1, 1], 3) + 5)
    dataset = robot([actions[:20]])
    fitted = recipe({"discretize": {"keys": "action", "method": method, "bins": bins}}).fit(dataset)
    low, high = actions[:20].min(0), actions[:20].max(0)
    (undo,) = fitted.plan(dataset.schema).steps[0].undos
    assert (np.abs(there_and_back(fitted, actions)[1] - actions.clip(low, high).astype(float)) <= undo.bound).all()
    assert (undo.bound <= (high - low) / (2 * bins if method == "uniform" else 2) + 1e-3).all()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([31743, 31999], "token 31743 is outside its range, the whole numbers from 31744 to 31999"),
        ([31800, 32000], "token 32000 is outside"),
        ([31800, 31800.5], "whole numbers"),
        ([31800, np.nan], "token nan"),
        ([31800], r"length \(1\), but the step gives \(2\)"),
        ([31800] * 4, r"length \(4\)"),
    ],
)
def test_bad_tokens_do_not_decode(ids, message):
    fitted = recipe({"discretize": OPENVLA}).fit(robot([[[0, 0]]]))
    with pytest.raises(DataError, match=f"'action'.*{message}"):
        fitted.invert({"action": np.array(ids)}, fitted.apply({})[1])


def test_what_has_no_bin_is_refused():
    strict = recipe({"discretize": {"keys": "a", "range": [0, 1], "above": "error"}})
    assert strict.apply({"a": f32([-3, 1])})[0]["a"].tolist() == [0, 255]
    for value, message in ((1.5, "outside the bins"), (np.nan, "cannot be coded"), (-np.inf, "cannot be coded")):
        with pytest.raises(DataError, match=f"'a'.*{message}"):
            strict.apply({"a": f32([value])})


PARTS = [Field("action/move", shape=(2,)), Field("action/open", dtype="bool"), Field("action/mode", dtype="int32")]
EPISODE = {"action/move": [[1, 2], [3, 4]], "action/open": [True, False], "action/mode": [7, 8]}


def test_dict_actions_become_one_vector_and_come_back():
    dataset = make_dataset(PARTS, [EPISODE])
    steps = {"concat": {"keys": "action/*", "into": "action"}}, {"pad_dims": {"keys": "action", "width": 6}}
    (episode,) = run_steps(dataset, *steps)
    assert list(episode) == ["action"]
    assert episode["action"].dtype == "float32"
    assert episode["action"].tolist() == [[1, 2, 1, 7, 0, 0], [3, 4, 0, 8, 0, 0]]
    fitted = recipe(*steps).fit(dataset)
    restored = fitted.invert({"action": episode["action"] + [0, 0, -0.1, 0.2, 9, 9]}, fitted.apply({})[1])
    assert {key: value.tolist() for key, value in restored.items()} == EPISODE
    assert {key: value.dtype for key, value in restored.items()} == {part.key: part.dtype for part in PARTS}


def test_concat_does_not_round_integers():
    dataset = make_dataset(PARTS, [{**EPISODE, "action/mode": [2**24 + 1, 0]}])
    with pytest.raises(DataError, match="'action/mode'.*Cast it to float64"):
        run_steps(dataset, {"concat": {"keys": "action/*", "into": "action"}})[0]["action"]


def test_concat_flattens_matrices_when_asked():
    frame, step = {"r": f32([[1, 2], [3, 4]]), "t": f32([5])}, {"keys": ["r", "t"], "into": "pose"}
    with pytest.raises(UsageError, match="flatten: true"):
        recipe({"concat": step}).apply(frame)
    joining = recipe({"concat": {**step, "flatten": True}})
    joined, trace = joining.apply(frame)
    assert joined["pose"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_equal(joining.invert(joined, trace), frame)


def test_masks_follow_slice_and_concat():
    cut = {"slice": {"key": "action", "into": {"a": 0, "b": [1, None]}}}
    dataset = robot([[[1, 2, 3], [4, 5, 6]]])
    (episode,) = run_steps(dataset, CHUNK, cut, {"concat": {"keys": ["b", "a"], "into": "c"}})
    assert set(episode) == {"c", "c_mask"}
    assert episode["c"][0].tolist() == [[2, 3, 1], [5, 6, 4], [5, 6, 4]]
    assert episode["c_mask"].tolist() == [[True, True, False], [True, False, False]]


def test_slice_invents_no_dimension_unasked():
    dataset, step = robot([[[1, 2, 3]]]), {"key": "action", "into": {"action": [0, 2]}}
    chunk = {"action": f32([[7, 8], [9, 9]])}
    bare, filling = (recipe({"slice": {**step, **more}}).fit(dataset) for more in ({}, {"fill": -1}))
    assert filling.invert(chunk, filling.apply({})[1])["action"].tolist() == [[7, 8, -1], [9, 9, -1]]
    with pytest.raises(UsageError, match="the rest of action"):
        bare.invert(chunk, bare.apply({})[1])


def test_pad_dims_marks_real_dimensions_and_needs_the_width_to_invert():
    step = {"pad_dims": {"keys": "action", "width": 3, "value": -1, "add_mask": True}}
    padded, _ = recipe(step).apply({"action": f32([5, 6])})
    assert (padded["action"].tolist(), padded["action_dim_mask"].tolist()) == ([5, 6, -1], [True, True, False])
    with pytest.raises(UsageError, match="'action'.*width before padding is not known"):
        recipe(step).invert({"action": np.ones(3)}, recipe(step).apply({})[1])
    declared = recipe(step, fields={"action": {"shape": [2]}})
    assert declared.invert({"action": np.ones((4, 3))}, declared.apply({})[1])["action"].shape == (4, 2)


def test_an_unfitted_recipe_may_make_the_action():
    joined, _ = recipe({"concat": {"keys": ["a", "b"], "into": "action"}}).apply({"a": f32([1, 2]), "b": f32(3)})
    assert {key: value.tolist() for key, value in joined.items()} == {"action": [1, 2, 3]}


@pytest.mark.parametrize(
    "windows",
    [
        [{"future": 3}],
        [{"history": 2, "future": 2, "stride": 2}],
        [{"future": 3}, {"history": 1}],
        [{"history": 1}, {"future": 2}],
    ],
    ids=str,
)
def test_delta_takes_the_present_state_from_any_window(windows):
    dataset = robot([[[10], [20], [30], [40]]], [[[1], [2], [3], [4]]])
    steps = [{"window": {"keys": STATE, **window}} for window in windows]
    remade = {"concat": {"keys": [STATE], "into": "joined"}}, {"slice": {"key": "joined", "into": {"cut": [0, 1]}}}
    (episode,) = run_steps(dataset, CHUNK, *steps, *remade, {"delta": {"keys": "action", "state": "cut"}})
    assert episode["action"][:2, :, 0].tolist() == [[9, 19, 29], [18, 28, 38]]


def test_delta_refuses_a_window_without_the_present_state():
    with pytest.raises(UsageError, match="ends before the present frame"):
        recipe({"window": {"keys": STATE, "history": 2, "future": 0}}, {"delta": "action"}).fit(make_dataset())


def test_concat_keeps_the_cells_beside_a_missing_one(cli, tmp_path):
    (tmp_path / "t.csv").write_text("id,mass,year\na,3750,2007\nb,,2008\nc,,\n")
    step = "concat: {keys: [mass, year], into: v%s}"
    refused = cli("run", tmp_path / "t.csv", tmp_path / "refused", "-t", step % "")
    assert refused.status == 1
    assert all(part in refused.err for part in ("'mass'", "episode 1", "allow_missing")), refused.err
    assert cli("run", tmp_path / "t.csv", tmp_path / "p", "-t", step % ", allow_missing: true").status == 0
    assert cli("invert", tmp_path / "p", tmp_path / "q").status == 0
    lines = next((tmp_path / "q").glob("*.csv")).read_text().splitlines()
    assert lines[1:] == ['"a",3750,2007', '"b",,2008', '"c",,']
