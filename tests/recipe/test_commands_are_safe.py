"""`invert` refuses what would reach a robot as a wrong command."""

import numpy as np
import pytest

import refold
from refold import DataError, RefoldWarning, UsageError
from tests.actions import CHUNK, robot
from tests.support import recipe

STATE = "observation/state"
DELTA = {"delta": "action"}
SKIPPING = {"normalize": {"keys": "action", "skip": [-1]}}


def moving():
    return robot([[[10, 1], [20, 0], [40, 1]]], [[[1, 5], [2, 6], [3, 7]]])


@pytest.mark.parametrize("key", ["action", "renamed"])
def test_a_chunk_of_deltas_by_step_inverts_one_step_at_a_time(key):
    renaming = [{"concat": {"keys": ["action"], "into": key}}]
    with pytest.warns(RefoldWarning, match=f"delta.*before the window on '{key}'"):
        fitted = recipe(DELTA, *renaming, {"window": {"keys": key, "future": 3}}).fit(moving())
        fitted.plan(moving().schema)
        _, trace = fitted.apply({STATE: np.array([1, 5], "float32")})
    with pytest.raises(UsageError, match="delta.*Pass one step"):
        fitted.invert({key: np.ones((3, 2))}, trace)
    assert fitted.invert({key: np.ones(2)}, trace)["action"].tolist() == [2, 6]
    assert fitted.invert({key: np.ones((1, 2))}, trace)["action"].tolist() == [[2, 6]]


def test_delta_after_the_window_draws_no_warning():
    assert recipe(CHUNK, DELTA).plan(moving().schema).warnings == []


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("step", [SKIPPING, {"delta": {"keys": "action", "skip": [-1]}}], ids=str)
def test_a_skipped_dimension_must_be_finite_but_padding_need_not(step, bad):
    fitted = recipe(step, {"pad_dims": {"keys": "action", "width": 3}}).fit(moving())
    _, trace = fitted.apply({STATE: np.zeros(2, "float32")})
    with pytest.raises(DataError, match=f"'action'.*dimension 1 is {bad}"):
        fitted.invert({"action": [0, bad, 0]}, trace)
    assert fitted.invert({"action": [0, 1, bad]}, trace)["action"][1] == 1


def test_stored_gaps_in_a_skipped_dimension_come_back(cli, tmp_path):
    refold.rewrite(robot([[[1, np.nan], [3, 1]]]), tmp_path / "a", recipe=recipe(SKIPPING), to="rlds")
    assert cli("invert", tmp_path / "a", tmp_path / "b").status == 0
    np.testing.assert_equal(next(iter(refold.open(tmp_path / "b")))["action"], [[1, np.nan], [3, 1]])
