"""Roles and dimension names: which fields the steps find by them, and what becomes of them."""

import json
import warnings

import numpy as np
import pytest

import refold
from refold import Field, Schema
from refold.testing import make_dataset
from tests.support import recipe, run_steps

pytestmark = pytest.mark.filterwarnings("error::refold.RefoldWarning")

ROBOT = Schema(
    [
        Field("q", shape=(3,), role="state", names=("shoulder", "elbow", "grip")),
        Field("cmd", shape=(3,), role="action"),
        Field("extra", shape=(2,)),
        Field("said", "text", "string", role="instruction"),
    ]
)


def planned(*steps, schema=ROBOT, **sections):
    return recipe(*steps, **sections).plan(schema).schema


def vectors(**given):
    """A dataset of one frame, with each vector given as its names and values."""
    roles = {"q": "state", "cmd": "action"}
    fields = [Field(key, shape=(len(own),), names=list(own), role=roles[key]) for key, own in given.items()]
    return make_dataset(fields, [{key: [list(own.values())] for key, own in given.items()}])


@pytest.mark.parametrize(
    ("step", "states"),
    [
        ({"rename": {"q": "p"}}, ["p"]),
        ({"copy": {"q": "p"}}, ["q"]),
        ({"copy": {"extra": "observation.state"}}, ["observation.state"]),
        ({"goal_frame": ["q"]}, ["q"]),
        ({"window": {"keys": ["q"], "history": 1}}, ["q"]),
        ({"pad_dims": {"keys": ["q"], "width": 5, "add_mask": True}}, ["q"]),
        ({"discretize": {"keys": ["q"], "range": [0, 1]}}, ["q"]),
        ({"slice": {"key": "q", "into": {"arm": [0, 2], "hand": 2}}}, ["arm", "hand"]),
        ({"slice": {"key": "q", "into": {"arm": [0, 2]}, "keep": True}}, ["q"]),
        ({"slice": {"key": "q", "into": {"observation/state": [0, 2], "hand": 2}}}, ["observation/state"]),
        ({"concat": {"keys": ["q", "extra"], "into": "all"}}, ["all"]),
        ({"concat": {"keys": ["q", "cmd"], "into": "all"}}, []),
        ({"map": {"keys": ["q"], "function": np.sum, "shape": []}}, ["q"]),
        ({"map": {"keys": ["q"], "function": np.abs, "into": "size"}}, ["q"]),
        ({"declare": {"fields": {"extra": {"role": "state"}}}}, ["extra"]),
        ({"declare": {"fields": {"q": {"role": None}}}}, []),
    ],
)
def test_where_a_role_goes(step, states):
    assert [field.key for field in planned(step).with_role("state")] == states


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"q": {"role": None}}, r"no field is the state.*`fields: \{KEY: \{role: state\}\}`, or with `state: KEY`"),
        ({"q": {"role": "state"}, "extra": {"role": "state"}}, "more than one state: q, extra"),
        ({"said": {"role": "state"}}, "'said': the state must be plain numbers"),
        ({"extra": {"role": "instruction"}}, "must be one text"),
        ({"extra": {"names": ["x", "y", "z"]}}, "'extra': it has 3 names.*Give 2"),
    ],
)
def test_what_is_refused(fields, complaint):
    with pytest.raises(refold.UsageError, match=complaint):
        planned({"delta": ["cmd"]}, fields=fields)


def test_a_schema_without_roles_and_an_unfitted_recipe_go_by_the_usual_keys():
    steps = recipe({"delta": ["action"]})
    bare = Schema([Field("action", shape=(1,)), Field("observation.state", shape=(1,))])
    assert steps.plan(bare).schema["action"].role == "action"
    assert steps.apply({"action": [5.0], "observation.state": [2.0]})[0]["action"] == [3]


def test_an_action_of_any_key_is_absent_on_the_robot():
    steps = recipe({"delta": ["cmd"]}, fields={"cmd": {"role": "action"}, "q": {"role": "state"}})
    _, trace = steps.apply({"q": [1.0, 2.0]})
    assert steps.invert({"cmd": [0.5, 0.5]}, trace)["cmd"].tolist() == [1.5, 2.5]


def test_recipes_that_differ_only_in_roles_do_not_share_them():
    dataset = make_dataset(Field(key, shape=(1,)) for key in ("a", "b", "action"))
    for key, expected in (("a", 9), ("b", 8)):
        fitted = recipe({"delta": ["action"]}, fields={key: {"role": "state"}}).fit(dataset)
        assert fitted.apply({"a": [1.0], "b": [2.0], "action": [10.0]})[0]["action"] == [expected]


@pytest.mark.parametrize(
    ("candidates", "fields", "width"),
    [
        (["observation/state"], {}, 1),
        (["observation/state"], {"other": {"role": "state"}}, 2),
        (["observation.state"], {}, 1),
        (["third", "observation/state"], {"other": {"role": "state"}}, 3),
    ],
)
def test_choose_lets_a_stated_role_override_only_a_usual_key(candidates, fields, width):
    schema = Schema(Field(key, shape=(n,)) for n, key in enumerate(["observation/state", "other", "third"], 1))
    assert planned({"choose": {"keys": {"x": candidates}}}, schema=schema, fields=fields)["x"].shape == (width,)


@pytest.mark.parametrize(("idle", "kept"), [(True, [1, 2, 3, 4]), (["action"], [1, 2]), ("state", [3, 4])])
def test_trim_watches_roles(idle, kept):
    fields = [Field("cmd", role="action"), Field("q", role="state"), Field("t")]
    dataset = make_dataset(fields, [{"cmd": [0, 0, 1, 1, 1, 1], "q": [0, 0, 0, 0, 1, 1], "t": range(6)}])
    assert run_steps(dataset, {"trim": {"idle": idle}})[0]["t"].tolist() == kept


def test_statistics_files_go_by_role(tmp_path):
    dataset = make_dataset(ROBOT.values())
    fitted = recipe({"normalize": ["q", "cmd"]}).fit(dataset)
    fitted.export_statistics(tmp_path / "stats.json", "openpi")
    assert set(json.loads((tmp_path / "stats.json").read_text())["norm_stats"]) == {"state", "actions"}
    imported = recipe({"normalize": {"keys": ["q", "cmd"], "statistics": str(tmp_path / "stats.json")}}).fit(dataset)
    np.testing.assert_equal(imported.apply(dataset[0].frame(0))[0], fitted.apply(dataset[0].frame(0))[0])


def test_names_follow_slicing_joining_and_padding(tmp_path):
    steps = recipe(
        {"slice": {"key": "q", "into": {"arm": [0, 2], "hand": -1}}},
        {"concat": {"keys": ["hand", "extra", "arm"], "into": "observation.state"}},
        {"pad_dims": {"keys": ["observation.state"], "width": 6}},
        {"rename": {"cmd": "action"}},
    )
    refold.rewrite(make_dataset(ROBOT.values()), tmp_path / "out", steps, to="lerobot", fps=10)
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert features["observation.state"]["names"] == ["grip", "extra.0", "extra.1", "shoulder", "elbow", "pad.5"]


def test_a_step_that_changes_the_width_loses_the_names():
    class Shorten(refold.FieldTransform):
        step_name = "shorten"

        def output(self, field):
            return field.replace(shape=(2,))

        def forward(self, value, field):
            return value[1:]

    assert planned(Shorten(keys=["q"]))["q"].names is None


@pytest.mark.parametrize(
    ("action", "state", "options", "expected", "warning"),
    [
        ({"b": 52, "a": 11}, {"a": 10, "b": 50}, {}, [2, 1], r"paired by name.*state_dims: \[1, 0\]"),
        ({"c": 8, "a": 11}, {"a": 10, "b": 50, "c": 5}, {}, [3, 1], "paired by name"),
        ({"a": 11}, {"a": 10, "b": 50}, {}, [1], None),
        ({"target_b": 52, "target_a": 11}, {"a.pos": 10, "b.pos": 50}, {}, [2, 1], "paired by name"),
        ({"b": 52, "a": 11}, {"a": 10, "b": 50}, {"state_dims": [0, 1]}, [42, -39], None),
        ({"b": 52, "hand": 1}, {"a": 10, "b": 50}, {"skip": ["hand"]}, [2, 1], "paired by name"),
        ({"action_0": 11, "action_1": 52}, {"state_0": 10, "state_1": 50}, {}, [1, 2], None),
        ({"motor_0": 11, "motor_1": 52}, {"a": 10, "b": 50}, {}, [1, 2], None),
        ({"x": 11, "b": 52}, {"a": 10, "b": 50}, {}, [1, 2], "differently, so it takes x - a\\."),
        ({"x": 11, "qw": 1}, {"x": 10, "qw": 1}, {}, [1, 0], "qw of 'cmd' look like a quaternion"),
        ({"x": 11, "qw": 1}, {"x": 10, "qw": 1}, {"skip": ["qw"]}, [1, 1], None),
    ],
)
def test_delta_pairs_dimensions_by_name(action, state, options, expected, warning):
    dataset = vectors(cmd=action, q=state)
    fitted = refold.Recipe.from_dict(recipe({"delta": {"keys": ["cmd"], **options}}).fit(dataset).to_dict())
    with pytest.warns(refold.RefoldWarning, match=warning) if warning else warnings.catch_warnings():
        assert next(iter(refold.Loader(dataset, fitted, batch_size=1)))["cmd"].tolist() == [expected]
        _, trace = fitted.apply({"q": list(state.values())})
        assert fitted.invert({"cmd": expected}, trace)["cmd"].tolist() == list(action.values())


def test_numbered_names_do_not_excuse_another_width():
    with pytest.raises(refold.UsageError, match="Say which go together"):
        run_steps(vectors(cmd={"motor_0": 1}, q={"motor_0": 1, "motor_1": 2}), {"delta": ["cmd"]})
