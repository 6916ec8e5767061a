"""What a cluster's workers get, and that tasks may run anywhere and twice. Ray itself is in `conformance/scale`."""

import importlib
import pickle
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
from ray import cloudpickle

import refold
from refold.engines import shipping
from refold.engines.base import Engine, Worker
from refold.engines.user_modules import UserModules
from refold.errors import warn
from refold.recipe import scanning as passes
from refold.rewriting.planning import plan_job
from refold.rewriting.rewrite import run_job
from refold.storage import as_location
from refold.testing import make_dataset
from tests.numbered import write_numbered
from tests.support import contents, recipe, write_rlds


class Strangers(Engine):
    """Runs every task twice and last to first, each time on a fresh copy of the work."""

    is_distributed = True

    def run(self, work, do, tasks, on_result, on_episodes=None):
        for task in reversed(list(tasks)):
            on_result(task, self._do(work, do, task))
            self._do(work, do, task)

    def in_order(self, work, do, tasks):
        return (self._do(work, do, task) for task in tasks)

    def _do(self, *sent):
        work, do, task = pickle.loads(cloudpickle.dumps(sent))
        return pickle.loads(pickle.dumps(do(work, task, Worker())))


@pytest.mark.parametrize("to", ["rlds", "lerobot", "lerobot-v2.1", "parquet"])
def test_tasks_that_run_elsewhere_twice_and_in_any_order_give_the_same_bytes(tmp_path, to):
    dataset = refold.open(write_numbered(tmp_path / "in", [4, 5, 6]), "train[2:]+train[:1]+train[1:2]")
    steps = [{"normalize": {"keys": ["action"]}}, {"filter": {"episodes": [0], "exclude": True}}]
    steps = recipe(*steps, *[{"select": ["action"]}] * (to == "parquet"))
    refold.rewrite(dataset, tmp_path / "expected", steps, to=to, allow_loss=True)
    job = plan_job(dataset, as_location(tmp_path / "out"), steps, to=to, engine=Strangers(None))
    run_job(job, Strangers(None), False, None, allow_loss=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_a_plan_travels_as_its_steps_saved_form(tmp_path):
    dataset = refold.open(write_rlds(tmp_path / "in"))
    plan = recipe({"resize": {"size": 8}}, {"normalize": {"keys": ["action"]}}).fit(dataset).plan(dataset.schema)
    steps, _ = plan.__reduce__()[1]
    assert [step.saved for step in steps] == [step.transform.to_dict() for step in plan.listed]
    with pytest.raises(refold.UsageError, match="register"):
        pickle.dumps(recipe({"map": {"keys": ["action"], "function": np.negative}}).plan(dataset.schema))


def test_replies_that_are_cut_short_still_fit_to_every_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "_REPLY_BYTES", 1)
    dataset = refold.open(write_rlds(tmp_path / "in"))
    fitted = recipe({"normalize": {"keys": ["action"]}}).fit(dataset, engine=Strangers(None))
    actions = np.concatenate([episode["action"] for episode in dataset])
    assert len(dataset) > 1 and fitted.statistics()["action"]["count"] == len(actions)
    np.testing.assert_allclose(fitted.statistics()["action"]["mean"], actions.mean(0, np.float64), atol=1e-6)


def test_a_node_that_does_not_see_the_destination_writes_nothing(tmp_path):
    class Apart(Strangers):
        def _do(self, work, do, task):
            return do(pickle.loads(pickle.dumps(work).replace(b"shared", b"nobody")), task, Worker())

    job = plan_job(make_dataset(), as_location(tmp_path / "shared"), recipe(), to="rlds")
    with pytest.raises(refold.UsageError, match="a folder that all nodes share"):
        run_job(job, Apart(None), False, None)
    assert not contents(tmp_path)


def test_a_file_that_changes_after_its_task_is_not_committed(tmp_path):
    source = refold.open(write_rlds(tmp_path / "in"), "train[:1]+train[1:]")

    def cut(done, total):
        for shard in (tmp_path / "out").glob("*-00000-of-00002"):
            shard.write_bytes(b"")

    with pytest.raises(OSError, match="changed after it was written"):
        refold.rewrite(source, tmp_path / "out", workers=1, progress=cut)
    refold.rewrite(source, tmp_path / "out")
    assert len(list(refold.open(tmp_path / "out"))) == len(source)


@pytest.mark.parametrize("node", ["lacks it", "has it", "has an old helper"])
def test_own_modules_reach_a_node(tmp_path, monkeypatch, node):
    (tmp_path / "mine/far_package").mkdir(parents=True)
    (tmp_path / "mine/far_package/__init__.py").write_text("import refold, far_helper")
    (tmp_path / "mine/far_package/later.py").write_text("from far_helper import ANSWER")
    (tmp_path / "mine/far_helper.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path / "mine")
    importlib.import_module("far_package")
    sent = pickle.dumps(UserModules.of(["far_package", "numpy", "json"]))
    del sys.modules["far_package"], sys.modules["far_helper"]
    assert b"def " not in sent  # Nothing that is installed.
    if node != "has it":
        shutil.rmtree(tmp_path / "mine")
    if node == "has an old helper":
        (tmp_path / "far_helper.py").write_text("ANSWER = 41")
    script = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).install(); from far_package.later import *; print(ANSWER)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, cwd=tmp_path)
    assert done.stdout == b"42\n", done.stderr


def test_an_installed_plugin_of_another_release_is_refused():
    with pytest.raises(refold.UsageError, match="'tests.support' is another version"):
        UserModules({}, {"tests.support": "0" * 64}).install()


@pytest.mark.parametrize(
    ("options", "message"), [({"engine": "rai"}, "Did you mean 'ray'"), ({"address": "host:1"}, "Add --engine ray")]
)
def test_a_wrong_choice_of_engine(tmp_path, options, message):
    with pytest.raises(refold.UsageError, match=message):
        refold.rewrite(make_dataset(), tmp_path / "out", to="rlds", **options)


def test_a_worker_sends_its_warnings_back_with_their_causes(monkeypatch):
    def task(*_):
        warn("ours", cause="mismatch", episode=3)
        warnings.warn("a library's", RuntimeWarning, stacklevel=1)

    monkeypatch.setattr(shipping, "_work_of", lambda reference: None)
    ours, other = pickle.loads(pickle.dumps(shipping.serve([None], task, None))).warnings
    assert (str(ours), ours.cause, ours.place, str(other)) == ("ours", "mismatch", {"episode": 3}, "a library's")
