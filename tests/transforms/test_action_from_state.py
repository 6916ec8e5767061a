import numpy as np
import pytest

import refold
from refold.errors import UsageError
from refold.testing import check_transform
from tests.support import recipe, run_steps

STATES = [np.float32(np.random.default_rng(length).normal(size=(length, 3))) for length in (5, 1, 4)]
FIELDS = {"state": {"names": ["x", "y", "gripper"], "unit": "m", "parts": {"arm": {"span": [0, 2]}}}}
CHUNKS = ["action_from_state", {"window": {"keys": ["action"], "future": 2}}, {"delta": {"keys": ["action"]}}]


def dataset(**more):
    episodes = [{"state": each, **{key: make(len(each)) for key, make in more.items()}} for each in STATES]
    return refold.from_episodes(episodes, fps=10, fields=FIELDS)


def test_the_action_is_the_next_state_and_the_last_holds_still():
    for episode, states in zip(run_steps(dataset(), "action_from_state"), STATES, strict=True):
        np.testing.assert_array_equal(episode["action"], [*states[1:], states[-1]])
        action = episode.schema["action"]
        assert (action.role, action.names, action.unit) == ("action", ("x", "y", "gripper"), "m")
        assert [(part.name, part.span) for part in action.parts] == [("arm", (0, 2))]
        assert episode.schema["state"].role == "state"


def test_the_last_frame_can_be_dropped():
    episodes = run_steps(dataset(), {"action_from_state": {"last": "drop"}})
    for episode, states in zip(episodes, STATES[::2], strict=True):
        np.testing.assert_array_equal(episode["state"], states[:-1])
        np.testing.assert_array_equal(episode["action"], states[1:])


@pytest.mark.parametrize("more", [{}, {"action": lambda length: np.ones((length, 7), np.float32)}])
def test_on_the_robot_it_is_a_target(more):
    source = dataset(**more)
    fitted = recipe(*CHUNKS).fit(source)
    chunk = next(iter(refold.Loader(source, fitted, batch_size=1, shuffle=False)))["action"][0]
    for served in (fitted, recipe(*CHUNKS)):
        for apply in (served.apply, served.stream()):
            outputs, trace = apply(source[0].frame(0))
            assert "action" not in outputs
            np.testing.assert_allclose(served.invert({"action": chunk}, trace)["action"], STATES[0][1:3], atol=1e-6)


def test_fit_reports_the_new_actions_round_trip(cli, tmp_path):
    refold.rewrite(dataset(action=lambda length: np.ones((length, 7), np.float32)), tmp_path / "data", to="rlds")
    recipe("action_from_state", {"discretize": {"keys": ["action"], "bins": 2}}).save(tmp_path / "recipe.json")
    result = cli("fit", tmp_path / "data", "--recipe", tmp_path / "recipe.json", "--out", tmp_path / "fitted.json")
    assert f"{np.ptp(np.concatenate([STATES[0][1:], STATES[1], STATES[2][1:]]), axis=0).max() / 4:.3g} m" in result.out


def test_contract_and_refusals():
    check_transform("action_from_state")
    check_transform({"action_from_state": {"last": "drop", "into": "target"}})
    with pytest.raises(UsageError, match="is no action"):
        run_steps(dataset(), {"action_from_state": {"into": "state"}})
