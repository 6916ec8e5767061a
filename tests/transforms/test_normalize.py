import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold import DataError, Field, RefoldWarning, UsageError
from refold.recipe.files import parse_yaml
from refold.testing import check_transform, make_dataset
from tests.actions import CHUNK, robot, there_and_back
from tests.support import recipe, run_steps

_RNG = np.random.default_rng(0)
# Ordinary, tiny, constant, constant but for rare values, constant within GR00T's tolerance, and a gripper.
X = np.stack(
    [
        _RNG.normal(3, 2, 400),
        _RNG.normal(0, 1e-6, 400),
        np.full(400, 0.25),
        np.where(np.arange(400) < 2, 0.7, 0.5),
        100 + _RNG.uniform(0, 1e-4, 400),
        _RNG.integers(0, 2, 400),
    ],
    axis=1,
)
PROBES = np.concatenate([X[:50], X[:5] + 9, X[:5] - 9])
MEAN, STD, MIN, MAX = X.mean(0), X.std(0), X.min(0), X.max(0)
Q01, Q99 = np.quantile(X, [0.01, 0.99], axis=0)
ARM = np.arange(6) < 5


def to_range(x, low, width):
    with np.errstate(all="ignore"):
        return 2 * (x - low) / width - 1


def from_range(y, low, width):
    return (y + 1) * width / 2 + low


def z_or_x(x):
    return np.where(STD == 0, x, (x - MEAN) / np.where(STD == 0, 1, STD))


def or_epsilon(width):
    return np.where(width == 0, 1e-8, width)


# Each policy's formulas, written out. The options under test are the lines of the manual.
FORMULAS = {
    "OpenVLA": (
        lambda x: np.where(MIN == MAX, 0, np.where(ARM, to_range(x, Q01, Q99 - Q01 + 1e-8).clip(-1, 1), x)),
        lambda y: np.where(ARM, from_range(y, Q01, Q99 - Q01), y),
    ),
    "pi0": (lambda x: (x - MEAN) / (STD + 1e-6), lambda y: y * (STD + 1e-6) + MEAN),
    "pi0.5, FAST": (lambda x: to_range(x, Q01, Q99 - Q01 + 1e-6), lambda y: from_range(y, Q01, Q99 - Q01 + 1e-6)),
    "Octo": (lambda x: np.where(ARM, (x - MEAN) / (STD + 1e-8), x), lambda y: np.where(ARM, y * STD + MEAN, y)),
    "Octo, bounds": (
        lambda x: np.where(ARM, to_range(x, Q01, Q99 - Q01 + 1e-8).clip(-1, 1), x),
        lambda y: np.where(ARM, from_range(y, Q01, Q99 - Q01), y),
    ),
    "Older GR00T, min_max": (
        lambda x: np.where(MIN == MAX, 0, to_range(x, MIN, MAX - MIN)),
        lambda y: from_range(y, MIN, MAX - MIN),
    ),
    "Older GR00T, q99": (
        lambda x: np.where(Q01 == Q99, x, to_range(x, Q01, Q99 - Q01)).clip(-1, 1),
        lambda y: from_range(y, Q01, Q99 - Q01),
    ),
    "Older GR00T, mean_std": (z_or_x, lambda y: y * STD + MEAN),
    "GR00T, min and max": (
        lambda x: np.where(np.isclose(MAX, MIN), 0, to_range(x, MIN, MAX - MIN)).clip(-1, 1),
        lambda y: from_range(y.clip(-1, 1), MIN, MAX - MIN),
    ),
    "GR00T, percentiles": (
        lambda x: np.where(np.isclose(Q99, Q01), 0, to_range(x, Q01, Q99 - Q01)).clip(-1, 1),
        lambda y: from_range(y.clip(-1, 1), Q01, Q99 - Q01),
    ),
    "GR00T, mean and std": (z_or_x, lambda y: np.where(STD == 0, y, y * STD + MEAN)),
    "LeRobot, SmolVLA": (lambda x: (x - MEAN) / (STD + 1e-8), lambda y: y * STD + MEAN),
    "LeRobot, MIN_MAX": (
        lambda x: to_range(x, MIN, or_epsilon(MAX - MIN)),
        lambda y: from_range(y, MIN, or_epsilon(MAX - MIN)),
    ),
    "LeRobot, QUANTILES": (
        lambda x: to_range(x, Q01, or_epsilon(Q99 - Q01)),
        lambda y: from_range(y, Q01, or_epsilon(Q99 - Q01)),
    ),
}


def manual(policy):
    page = (Path(__file__).parents[2] / "docs" / "numbers.md").read_text()
    return parse_yaml("{" + re.search(rf"^\| {re.escape(policy)} \| `(.*?)`", page, re.M)[1] + "}")


def normalize(dataset, **options):
    return recipe({"normalize": {"keys": "action", **options}}).fit(dataset)


@pytest.mark.parametrize("policy", FORMULAS)
def test_the_manuals_line_reproduces_the_policy(policy):
    forward, backward = FORMULAS[policy]
    fitted = normalize(robot(np.split(X, 4), dtype="float64"), **manual(policy))
    np.testing.assert_allclose(there_and_back(fitted, PROBES)[0], forward(PROBES), rtol=1e-8, atol=1e-8)
    emitted = np.random.default_rng(1).uniform(-3, 3, (20, 6))
    restored = fitted.invert({"action": emitted}, fitted.apply({})[1])["action"]
    np.testing.assert_allclose(restored, backward(emitted), rtol=1e-13, atol=1e-14)


def test_openvla_zeroes_an_unused_dimension_even_outside_the_mask():
    actions = np.array([[0, 1], [4, 1]], "float32")
    assert there_and_back(normalize(robot([actions]), **manual("OpenVLA")), actions)[0].tolist() == [[-1, 0], [1, 0]]


@pytest.mark.parametrize("method", ["mean_std", "min_max", "quantile"])
def test_by_default_a_constant_gives_zero_and_rare_values_survive(method):
    fitted = normalize(robot([X], dtype="float64"), method=method)
    coded, restored = there_and_back(fitted, X)
    assert not coded[:, 2].any()
    np.testing.assert_allclose(restored, X, atol=1e-13)
    assert fitted.invert({"action": np.ones(6)}, fitted.apply({})[1])["action"][2] == 0.25


@pytest.mark.parametrize("options", [{}, {"method": "quantile", "clip": True}, {"method": "min_max", "skip": [-1]}])
def test_contract(options):
    check_transform({"normalize": {"keys": ["action", "observation/*", "reward"], **options}})


@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["float16", "float32", "float64", "int32"]),
    policy=st.sampled_from([None, *FORMULAS]),
    mask=st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_the_inverse_meets_its_bound(seed, dtype, policy, mask):
    rng = np.random.default_rng(seed)
    spread = 10 ** rng.uniform(-3, 2, 4) * rng.choice([0, 1, 1], 4)
    actions = (rng.normal(size=(30, 4)) * spread + rng.normal(size=4) * 100).astype(dtype)
    options = {name: value for name, value in (manual(policy) if policy else {}).items() if name != "skip"}
    dataset = robot([actions], dtype=dtype)
    fitted = normalize(dataset, **options, mask=mask)
    (undo,) = fitted.plan(dataset.schema).steps[0].undos
    error = np.abs(there_and_back(fitted, actions)[1].astype(float) - actions)
    assert (error <= undo.bound).all()
    if policy is None:
        assert (undo.bound <= 20 * np.finfo("float32" if dtype == "int32" else dtype).eps * 1000).all()


def test_values_out_of_range_come_back_unless_clipped():
    dataset, far = robot([[[0.0], [2.0]]]), np.array([[-100], [7]], "float32")
    assert there_and_back(normalize(dataset, method="min_max"), far)[1].tolist() == [[-100], [7]]
    assert there_and_back(normalize(dataset, method="min_max", clip=True), far)[1].tolist() == [[0], [2]]
    assert there_and_back(normalize(dataset, clip=5), far)[0].tolist() == [[-5], [5]]


@pytest.mark.parametrize(
    "choice", [{"mask": [True, False]}, {"mask": {"action": [1, 0]}}, {"dims": ["x"]}, {"skip": [-1]}]
)
def test_ways_to_choose_dimensions(choice):
    actions = np.array([[0, 5], [2, 7]], "float32")
    fitted = normalize(robot([actions], names=["x", "gripper"]), **choice)
    assert there_and_back(fitted, actions)[0].tolist() == [[-1, 5], [1, 7]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": [True]}, "1 entries, but 'action' has 7"),
        ({"mask": {"acton": [True]}}, "Did you mean 'action'"),
        ({"dims": [7]}, "no dimension 7"),
        ({"dims": [0], "skip": [1]}, "only one of"),
        ({"per_step": True}, "need a `window`"),
        ({"constant": "epsilon"}, "needs an `epsilon`"),
        ({"keys": "observation/image"}, "takes kind array"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        normalize(make_dataset(), **options)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_is_refused_everywhere(bad):
    good = np.arange(8.0).reshape(4, 2)
    broken = np.where(good == 5, bad, good)
    with pytest.raises(DataError, match=rf"episode 1, step 1 .*'action', frame 2: dimension 1 is {bad}.*Fix"):
        normalize(robot([good, broken]))
    fitted = normalize(robot([good]), clip=True, clip_inverse=True)
    with pytest.raises(DataError, match="'action'.*cannot be coded"):
        fitted.apply({"action": broken[2]})
    with pytest.raises(DataError, match="'action'.*cannot be coded"):
        fitted.invert({"action": broken}, fitted.apply({})[1])
    untouched = normalize(robot([good, broken]), skip=[1])
    json.dumps(untouched.to_dict(), allow_nan=False)
    np.testing.assert_equal(untouched.apply_batch([{"action": row} for row in broken])[0]["action"][:, 1], broken[:, 1])
    with pytest.raises(DataError, match="'action'.*dimension 1.*no command"):
        there_and_back(untouched, broken)


def test_state_of_another_key_or_width_is_refused():
    fitted = recipe({"normalize": {"keys": "a*"}}).fit(make_dataset())
    with pytest.raises(UsageError, match=r"'action' have the shape \(7\), but it needs \(6\). Fit"):
        fitted.plan(refold.Schema([Field("action", shape=(6,))]))
    with pytest.raises(UsageError, match="fitted to action, not to 'arm'. Fit"):
        fitted.plan(refold.Schema([Field("arm", shape=(7,))]))
    with pytest.raises(DataError, match="'action'"):
        fitted.invert({"action": np.zeros(1)}, fitted.apply({})[1])


def test_nearly_constant_dimensions_draw_a_warning():
    with pytest.warns(RefoldWarning) as caught:
        normalize(robot([X], dtype="float64"))
    constant, nearly = (str(warning.message) for warning in caught)
    assert "'action' is constant in dimension 2," in constant
    assert "'action' is nearly constant in dimension 1, 4," in nearly
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        normalize(robot([X], dtype="float64"), skip=[1, 2, 4])
        normalize(robot([_RNG.normal(size=(50, 2)) * [500, 0.003]]))


def test_absent_values_stay_absent_and_do_not_count():
    field = Field("action", shape=(1,))
    dataset = make_dataset([field], [{"action": [[0], [2]]}])
    holed = refold.Compute(field, [field], lambda value: None if value == 0 else value)

    class Holes(refold.Transform):
        def bind(self, schema):
            yield holed

    Holes.step_name = "holes"
    assert recipe(Holes(), {"normalize": "action"}).fit(dataset).statistics()["action"]["count"] == 1
    assert run_steps(dataset, Holes(), {"normalize": "action"})[0].frame(0)["action"] is None


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("per_step", [False, True])
def test_statistics_come_after_the_window_and_the_delta(per_step, skip_padding):
    rng = np.random.default_rng(2)
    actions, states = ([rng.normal(size=(n, 2)).astype("float32") for n in (9, 2, 5)] for _ in range(2))
    chunks = np.array(
        [
            [a[min(t + h, len(a) - 1)] - s[t] if t + h < len(a) or not skip_padding else [np.nan] * 2 for h in range(3)]
            for a, s in zip(actions, states, strict=True)
            for t in range(len(a))
        ],
        np.float64,
    )
    options = {"keys": "action*", "method": "quantile", "per_step": per_step, "skip_padding": skip_padding}
    dataset = robot(actions, states)
    fitted = recipe(CHUNK, {"delta": "action"}, {"normalize": options}).fit(dataset)
    found, axis = fitted.statistics()["action"], 0 if per_step else (0, 1)
    low, high = np.nanquantile(chunks, [0.01, 0.99], axis=axis)
    np.testing.assert_allclose([found["q01"], found["q99"]], [low, high], atol=1e-12)
    np.testing.assert_allclose(found["std"], np.nanstd(chunks, axis=axis), atol=1e-12)

    coded = fitted.plan(dataset.schema).run(dataset[0])["action"][0]
    np.testing.assert_allclose(coded, to_range(chunks[0], low, high - low), atol=1e-6)
    _, trace = fitted.apply({"observation/state": states[0][0]})
    for horizon in (3, 2):
        restored = fitted.invert({"action": coded[:horizon]}, trace)["action"]
        np.testing.assert_allclose(restored, actions[0][:horizon], atol=1e-6)
    for wrong in (np.zeros((4, 2)), np.zeros(2)) if per_step else ():
        with pytest.raises(DataError, match="at most 3 steps"):
            fitted.invert({"action": wrong}, trace)


def test_a_result_too_large_for_its_dtype_is_refused():
    with pytest.raises(DataError, match="'action'.*out of range for float32"):
        there_and_back(normalize(robot([[[0], [1e-30]]])), np.array([[1e30]], "float32"))
