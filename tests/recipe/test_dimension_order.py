"""Dimensions that have names are matched by name: in a fitted recipe, a mixture and a merge."""

import numpy as np
import pytest

import refold
from refold import Field, Loader, Mixture, RefoldWarning, UsageError
from refold.testing import make_dataset
from tests.support import recipe

JOINTS = {"elbow": [10, 30], "wrist": [0, 1], "gripper": [5, 9], "pan": [10, 30]}
ARM, TURNED = ("elbow", "wrist", "gripper"), ("wrist", "gripper", "elbow")


def robot(names, key="action", fps=None):
    values = np.transpose([JOINTS[name] for name in names])
    return make_dataset([Field(key, shape=(3,), names=names)], [{key: values}]).at_rate(fps)


def actions(data, steps=None):
    return next(iter(Loader(data, steps, 8, shuffle=False)))["action"].tolist()


def test_a_fitted_recipe_gets_the_order_that_it_was_fitted_to():
    fitted = recipe({"normalize": "action"}).fit(robot(ARM))
    with pytest.warns(RefoldWarning, match="put in the order of the fit: elbow, wrist, gripper"):
        assert actions(robot(TURNED), fitted) == [[-1, -1, -1], [1, 1, 1]]
    with pytest.warns(RefoldWarning, match="matched by position"):
        assert actions(robot(("pan", "wrist", "gripper")), fitted) == [[-1, -1, -1], [1, 1, 1]]


@pytest.mark.parametrize("section", ["prepare", "transforms"])
def test_a_rewrite_refuses_statistics_of_another_order(section, tmp_path):
    fitted = refold.Recipe.from_dict({section: [{"normalize": "action"}]}).fit(robot(ARM))
    with pytest.raises(UsageError, match="fitted to 'action' as elbow, wrist, gripper, but here that is wrist"):
        refold.rewrite(robot(TURNED), tmp_path, fitted, to="rlds")


def test_a_mixture_takes_the_first_sources_order():
    mixture = Mixture({"a": robot(ARM), "b": robot(TURNED)})
    assert actions(mixture) == [[10, 0, 5], [30, 1, 9]] * 2
    with pytest.warns(RefoldWarning, match="by position"):
        actions(Mixture({"a": robot(ARM), "b": robot(("pan", "wrist", "gripper"))}))


def test_a_mixture_refuses_orders_that_meet_only_within_the_recipe():
    steps = recipe({"choose": {"keys": {"action": ["x", "y"]}}}, {"pad_dims": {"keys": "action", "width": 4}})
    with pytest.raises(UsageError, match="one key in the sources' own steps"):
        actions(Mixture({"a": robot(ARM, "x"), "b": robot(TURNED, "y")}), steps)


def test_a_window_over_two_frame_rates_is_named():
    with pytest.warns(RefoldWarning, match="5 fps in a, 50 fps in b"):
        actions(
            Mixture({"a": robot(ARM, fps=5), "b": robot(ARM, fps=50)}),
            recipe({"window": {"keys": "action", "future": 2}}),
        )


def test_a_merge_takes_the_first_sources_order(tmp_path):
    refold.rewrite([robot(ARM), robot(TURNED)], tmp_path / "same", to="lerobot", fps=10)
    merged = refold.open(tmp_path / "same")
    assert merged.schema["action"].names == ARM and actions(merged) == [[10, 0, 5], [30, 1, 9]] * 2
    with pytest.warns(RefoldWarning, match="else by position"):
        refold.rewrite([robot(ARM), robot(("pan", "wrist", "gripper"))], tmp_path / "other", to="rlds")
    with pytest.raises(UsageError, match="its dimensions are"):
        refold.rewrite([robot(ARM), robot(("wrist", "pan", "gripper"))], tmp_path / "shifted", to="rlds")
