"""What `inspect` counts, and that the checks follow the roles."""

import json

import pytest

from refold import Field
from refold.check import contents
from refold.formats.lerobot.reader import LeRobotReader
from refold.testing import make_dataset
from tests.check.planting import TEXT, findings, places, sound_episode, write
from tests.viewer.test_report import snapshot_of


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Episode i of `train` has 3 + i frames and its own task."""
    train = [{"action": [[0, 1]] * (3 + i), TEXT: [f"task {i}"] * (2 + i) + ["rest"]} for i in range(12)]
    fields = [Field("action", shape=(2,), names=("pan", "tilt")), Field(TEXT, "text", "string")]
    return write(tmp_path_factory.mktemp("contents") / "in", {"train": train, "val": train[:1]}, fields)


def counts(cli, source):
    facts = json.loads(cli("inspect", source, "--json").out)
    return [facts[name] for name in contents.Contents._fields]


EXACT = [105, {"train": 102, "val": 3}, 3, 14, {"rest": 13, **{f"task {i}": 1 for i in range(12)}, "task 0": 2}, None]


def test_a_small_dataset_is_counted_exactly(cli, source):
    assert counts(cli, source) == EXACT
    lines = [" ".join(line.split()) for line in cli("inspect", source).out.splitlines()]
    expected = ["train 12 episodes 102 frames", "Length: 105 frames, 3 to 14 per episode", "action pan, tilt"]
    expected += ["action array float32 (2) action", "13 episodes rest", "and 3 more, which --json lists"]
    assert [line for line in expected if line not in lines] == []


def test_lerobot_is_counted_from_its_metadata_alone(cli, source, tmp_path, monkeypatch):
    assert cli("run", source, tmp_path / "out", "--to", "lerobot", "--fps", 10).status == 0
    monkeypatch.delattr(LeRobotReader, "_open")
    assert counts(cli, tmp_path / "out") == EXACT


def test_a_large_dataset_is_estimated_and_says_so(cli, source, monkeypatch):
    monkeypatch.setattr(contents, "_MOST_EPISODES", 4)
    tasks = {"rest": 4, "task 0": 2, "task 1": 1, "task 2": 1}
    assert counts(cli, source) == [51, {"train": 48, "val": 3}, 3, 5, tasks, 4]
    out = cli("inspect", source).out
    assert "about 51 frames, 3 to 5 per episode, estimated from 4 episodes" in out and "sample of 4 episodes" in out
    monkeypatch.setattr(contents, "_LARGEST_EPISODE_BYTES", 10)
    assert counts(cli, source)[0] is None and "not counted" in cli("inspect", source).out


@pytest.mark.parametrize(
    ("damage", "status"), [(lambda file: file.write_bytes(b"?" * 99), 0), (lambda f: f.unlink(), 1)]
)
def test_damage_leaves_the_schema_and_the_other_splits(cli, tmp_path, damage, status):
    write(tmp_path, {"train": [sound_episode(0, 3)], "val": [sound_episode(1, 4)]})
    damage(next(tmp_path.rglob("*-train.tfrecord*")))
    result = cli("inspect", tmp_path)
    assert result.status == status and "observation/state" in result.out and "not counted" in result.out
    assert counts(cli, tmp_path)[:2] == [None, {"train": None, "val": 4}]


def test_a_recipe_s_roles_decide_what_is_checked(cli, tmp_path):
    sound = sound_episode(0)
    episode = {"u": sound["action"], "x": sound["action"], "t": [*range(12), *range(20, 32)], "say": [" "] * 24}
    fields = [Field("u", shape=(3,)), Field("x", shape=(3,)), Field("t"), Field("say", "text", "string")]
    source, recipe = write(tmp_path / "in", {"train": [episode]}, fields), tmp_path / "roles.yaml"
    assert findings(cli, source) == []
    recipe.write_text("fields: {u: {role: action}, x: {role: state}, t: {role: time}, say: {role: instruction}}")
    found = findings(cli, source, "--recipe", recipe)
    assert places(found, "action-copies-state") == [("train", 0, "u", None)]
    assert places(found, "timestamp-gap") == [("train", 0, "t", 12)]
    assert places(found, "empty-instruction") == [("train", 0, "say", 0)]
    recipe.write_text("fields: {u: {role: action}, x: {role: state}}")
    findings(cli, source, "--recipe", recipe, "--html", tmp_path / "report.html")
    series = snapshot_of((tmp_path / "report.html").read_text("utf-8"))["episodes"]["0"]["series"]
    assert {own["key"]: own["role"] for own in series if own["role"]} == {"u": "action", "x": "state"}


def test_a_notebook_shows_roles():
    assert ">state</td>" in make_dataset([Field("qpos")], [{"qpos": [0.0]}])._repr_html_()
