import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refold
from refold import DataError, Field, UsageError
from refold.data import episode as episode_module
from refold.data.column import Column
from refold.recipe import scanning as passes
from refold.recipe.round_trip import round_trips
from refold.testing import make_dataset
from tests.actions import CHUNK, robot
from tests.support import contents, recipe, write_rlds

STATE = "observation/state"
QUANTILE = {"normalize": {"keys": "action", "method": "quantile"}}
FROZEN = Path(__file__).parents[1] / "frozen" / "fitted_numbers_v1.json"


def assert_equals_numpy(found, frames):
    frames = np.concatenate(frames).astype(np.float64)
    assert found["count"] == len(frames)
    np.testing.assert_array_equal([found["q01"], found["q99"]], np.quantile(frames, [0.01, 0.99], axis=0))
    np.testing.assert_array_equal([found["min"], found["max"]], [frames.min(0), frames.max(0)])
    np.testing.assert_allclose([found["mean"], found["std"]], [frames.mean(0), frames.std(0)], rtol=1e-12)


def apart(count, start=0):
    """Episodes of unequal length, whose ranges do not overlap."""
    rng = np.random.default_rng(start)
    return [(rng.random((3 + 7 * n, 2)) + 10 * n + start).astype("float32") for n in range(count)]


def test_bridge_equals_numpy(samples):
    path = samples / "data/rlds/bridge_dataset"
    found = recipe({"normalize": ["action", STATE]}).fit(refold.open(path)).statistics()
    for key in ("action", STATE):
        assert_equals_numpy(found[key], [episode[key] for episode in refold.open(path, split="train")])


def test_frames_are_pooled_over_train_alone_or_else_over_all():
    first, second = apart(5), apart(3, start=1000)
    assert_equals_numpy(recipe(QUANTILE).fit(robot({"val": second, "train": first})).statistics()["action"], first)
    assert_equals_numpy(recipe(QUANTILE).fit(robot({"a": first, "b": second})).statistics()["action"], first + second)


def test_cuts_and_workers_change_no_bit(monkeypatch):
    episodes = apart(9)
    whole = recipe(QUANTILE).fit(robot([np.concatenate(episodes)]))
    monkeypatch.setattr(episode_module, "_CHUNK_BYTES", 40)
    assert all(recipe(QUANTILE).fit(robot(episodes), workers=workers) == whole for workers in (1, 2, 8))


def test_other_columns_are_not_read():
    class Untouchable(Column):
        def read(self, frames, reading):
            raise AssertionError("an image was read")

    dataset = make_dataset()
    episode = dataset.reader.episode
    dataset.reader.episode = lambda *at: episode(*at).with_columns(
        {**episode(*at).columns, "observation/image": Untouchable()}
    )
    fitted = recipe({"resize": {"size": 8}}, QUANTILE).fit(dataset)
    assert [trip.field.key for trip in round_trips(fitted.plan(dataset.schema), passes.Scanner(dataset))] == ["action"]


def test_skip_bad_leaves_the_whole_episode_out(monkeypatch):
    monkeypatch.setattr(episode_module, "_CHUNK_BYTES", 40)
    episodes = apart(4)
    episodes[2][-1, 0] = np.nan
    with pytest.raises(DataError, match="episode 2.*frame 16"):
        recipe(QUANTILE).fit(robot(episodes))
    with pytest.warns(refold.RefoldWarning, match="without 1 of the episodes"):
        fitted = recipe(QUANTILE).fit(robot(episodes), skip_bad=True)
    assert_equals_numpy(fitted.statistics()["action"], episodes[:2] + episodes[3:])


def test_no_frames_is_an_error():
    with pytest.raises(DataError, match="'action'.*nothing to fit"):
        recipe(QUANTILE).fit(robot([np.zeros((0, 2))]))


def test_state_is_refused_once_an_earlier_step_changes():
    saved = recipe({"delta": "action"}, QUANTILE).fit(make_dataset()).to_dict()
    saved["transforms"][0]["delta"]["skip"] = [-1]
    with pytest.raises(UsageError, match="step 2.*'action' was fitted before.*refold fit"):
        refold.Recipe.from_dict(saved).apply({STATE: np.zeros(7)})


def test_a_new_process_needs_only_the_file(tmp_path):
    dataset = make_dataset()
    fitted = recipe({"delta": "action"}, QUANTILE).fit(dataset)
    fitted.save(tmp_path / "fitted.json")
    frame = {key: dataset[0][key][1].tolist() for key in ("action", STATE)}
    program = (
        "import numpy, refold\n"
        f"frame = {{key: numpy.array(value, 'float32') for key, value in {frame}.items()}}\n"
        "print(refold.Recipe.load('fitted.json').apply(frame)[0]['action'].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True).stdout
    assert json.loads(printed) == fitted.plan(dataset.schema).run(dataset[0])["action"][1].tolist()


def test_the_frozen_recipe_still_means_the_same():
    """Fitted to actions of [0, 0] and [4, 1], and states of [0, 10] and [2, 30]."""
    frozen = refold.Recipe.load(FROZEN)
    coded, trace = frozen.apply({"action": np.array([2.5, 1], "float32"), STATE: np.array([1, 30], "float32")})
    assert (coded["action"].tolist(), coded[STATE].tolist()) == ([107, 109], [0, 1, 0])
    np.testing.assert_allclose(frozen.invert(coded, trace)["action"], [2.5, 0.95])


def test_round_trip_errors_cover_both_sides_of_a_step_that_stays():
    dataset = robot([[[0.0], [1], [2], [100]]])
    clipped = {"normalize": {"keys": "action", "method": "quantile", "quantiles": [0, 2 / 3], "clip": True}}
    binned = {"discretize": {"keys": "action", "bins": 1}}
    cases = ([clipped, CHUNK], 98), ([CHUNK, binned], 50), ([{"binarize": "action"}, binned], 0.5)
    for steps, error in cases:
        plan = recipe(*steps).fit(dataset).plan(dataset.schema)
        (trip,) = round_trips(plan, passes.Scanner(dataset))
        assert trip.errors.tolist() == [pytest.approx(error)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    fields = [Field("action/move", shape=(2,)), Field("action/grip")]
    episodes = [{"action/move": moves * [0.001, 1], "action/grip": np.ones(len(moves))} for moves in apart(3)]
    return write_rlds(tmp_path_factory.mktemp("fit") / "source", fields, episodes)


def test_the_command_saves_reports_and_exports(cli, source, tmp_path):
    (tmp_path / "recipe.yaml").write_text("- concat: {keys: [action/move, action/grip], into: action}")
    steps = ["-t", "normalize: {keys: action, method: quantile, clip: true}"]
    options = ["--recipe", tmp_path / "recipe.yaml", *steps, "--split", "train[1:]", "--workers", 2]
    status, out, err = cli(
        "fit", source, *options, "--out", tmp_path / "f.json", "--export", f"openpi={tmp_path}/n.json"
    )
    assert status == 0
    assert err.count("'action' is constant between q01 and q99 in dimension 2") == 1
    moves = np.concatenate(apart(3)[1:])[:, 1].astype(float)
    cut_off = np.abs(moves - moves.clip(*np.quantile(moves, [0.01, 0.99]))).max()
    assert float(re.search(r"action/move +(\S+) +in dimension 1", out)[1]) == pytest.approx(cut_off, rel=0.01)
    assert "2 episodes of train" in out
    assert refold.Recipe.load(tmp_path / "f.json").statistics()["action"]["count"] == len(moves)
    assert json.loads((tmp_path / "n.json").read_text())["norm_stats"]["actions"]["mean"][2] == 1


def test_the_command_refuses_bad_calls_before_it_writes(cli, source, tmp_path):
    before, step = contents(source), ["-t", "normalize: action/move"]
    for arguments, message in (
        (["--out", tmp_path / "f.json"], "nothing to fit"),
        ([*step, "--out", tmp_path], "is a folder"),
        ([*step, "--out", next(source.rglob("features.json"))], "a file of the source"),
        ([*step, "--out", tmp_path / "f.json", "--export", "octo=x"], "FORMAT=FILE"),
    ):
        result = cli("fit", source, *arguments)
        assert (result.status, message in result.err) == (2, True)
    assert (contents(source), contents(tmp_path)) == (before, {})


def test_run_fits_first_and_invert_undoes_it(cli, tmp_path):
    source = write_rlds(tmp_path / "source")
    steps = ["delta: action", "normalize: [action, observation/state]", "concat: {keys: [action, reward], into: a}"]
    steps += ["pad_dims: {keys: a, width: 12}", "slice: {key: observation/state, into: {a3: [0, 3], b4: [3, 7]}}"]
    assert cli("run", source, tmp_path / "out", *(part for step in steps for part in ("-t", step))).status == 0
    stored = np.concatenate([episode["a"] for episode in refold.open(tmp_path / "out")])
    np.testing.assert_allclose([stored[:, :7].mean(0), stored[:, :7].std(0) - 1], 0, atol=1e-6)
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    for restored, original in zip(refold.open(tmp_path / "back"), refold.open(source), strict=True):
        for key in ("action", "reward", STATE):
            np.testing.assert_allclose(restored[key], original[key], atol=1e-6)


def test_invert_keeps_the_parts_that_it_cannot_put_back(cli, tmp_path):
    steps = ["slice: {key: observation/state, into: {xyz: [0, 3]}}", "concat: {keys: [action, reward], into: a}"]
    steps += ["binarize: {keys: a, dims: [-1]}", "normalize: xyz"]
    arguments = (part for step in steps for part in ("-t", step))
    assert cli("run", write_rlds(tmp_path / "source"), tmp_path / "out", *arguments).status == 0
    assert not list(tmp_path.rglob("refold.trace.json"))
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    assert {"xyz", "a"} <= set(refold.open(tmp_path / "back").schema)


def test_run_skips_bad_episodes_while_fitting(cli, tmp_path):
    episodes = [{"action": actions} for actions in ([0, 2], [np.nan, 9])]
    source = write_rlds(tmp_path / "source", [Field("action")], episodes)
    assert cli("run", source, tmp_path / "out", "-t", "normalize: action", "--skip-bad").status == 0
    assert [episode["action"].tolist() for episode in refold.open(tmp_path / "out")] == [[-1, 1]]
