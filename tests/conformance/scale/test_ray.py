"""A Ray cluster of two nodes between two buckets, and what may happen to either on the way."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest

import refold
from scripts.services import KEY, SECRET, free_port, wait_for
from tests.manual import ROOT, run_examples
from tests.support import contents, recipe

RESIZE = "resize: {size: [48, 64]}"
NORMALIZE = "normalize: {keys: [action], method: quantile}"
# A LeRobot dataset this small is one task for each term.
PARTS = "+".join(f"train[{start}:{start + 2}]" for start in range(0, 24, 2))

# Notes who handles each episode, and while `gate` exists holds up all but the first eight.
PLUGIN = """
import os, pathlib, time, uuid
import refold
from gate_settings import FREE

@refold.register("gated")
class Gated(refold.Transform):
    folder: str

    def bind(self, schema):
        yield refold.Keep(self.wait)

    def wait(self, episode):
        folder = pathlib.Path(self.folder)
        is_held = len(list(folder.glob("seen-*"))) >= FREE + int((folder / "extra").read_text())
        (folder / f"{'held' if is_held else 'seen'}-{os.environ.get('REFOLD_TEST_NODE')}-{uuid.uuid4()}").touch()
        while is_held and (folder / "gate").exists():
            time.sleep(0.05)
        return True
"""


class Gated:
    """A rewrite that stops half way until `release`, and the output that the local engine gives for it."""

    def __init__(self, command, folder, source, url, dest):
        self._command, self._folder = command, folder
        (folder / "gated_step.py").write_text(PLUGIN)
        (folder / "gate_settings.py").write_text("FREE = 8")
        (folder / "extra").write_text("24" if source.name == "lerobot" else "0")  # For the survey.
        flags = ["--plugin", "gated_step", "-t", f"gated: {{folder: {folder}}}", "-t", RESIZE, "--split", PARTS]
        command("run", source, folder / "expected", *flags).finish()
        self.expected, self._line = contents(folder / "expected"), ["run", url, dest, *flags]
        for note in [*folder.glob("seen-*"), *folder.glob("held-*")]:
            note.unlink()

    def run(self, *flags):
        return self._command(*self._line, *flags)

    def run_until_held(self, *flags, nodes=2):
        (self._folder / "gate").touch()
        process = self.run(*flags)
        wait_for(lambda: len(self.holders()) >= nodes or process.poll() is not None, "the workers to reach the gate")
        assert process.poll() is None, process.communicate()[0]
        return process

    def holders(self):
        return {note.name[5:-37] for note in self._folder.glob("held-*")}

    def release(self):
        (self._folder / "gate").unlink()


@pytest.fixture(params=["rlds", "lerobot"])
def gated(request, command, local, sources, dest, tmp_path):
    return Gated(command, tmp_path, local / request.param, f"{sources}/{request.param}", dest)


@pytest.fixture
def ray(cluster):
    return ["--engine", "ray", "--address", cluster.address]


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("rlds", ["-t", RESIZE, "-t", NORMALIZE, "-t", "split: {val: 0.25}"]),
        ("rlds", ["--to", "lerobot", "--fps", 10]),
        ("lerobot", ["--split", PARTS, "-t", RESIZE]),
        ("lerobot", ["--split", PARTS, "--to", "lerobot-v2.1"]),
    ],
)
def test_from_bucket_to_bucket_it_gives_the_local_engines_bytes(
    s3, cluster, command, local, sources, dest, tmp_path, source, flags
):
    command("run", local / source, "expected", *flags).finish()
    output = command(
        "run", f"{sources}/{source}", dest, *flags, "--engine", "ray", RAY_ADDRESS=cluster.address
    ).finish()
    assert s3.contents(dest) == contents(tmp_path / "expected")
    assert "24/24 episodes" in output
    logs = [file for file in cluster.folder.rglob("*") if file.is_file()]
    assert len(logs) > 10 and not any(SECRET.encode() in file.read_bytes() for file in logs)


def test_a_worker_node_that_is_killed(s3, cluster, ray, gated, dest):
    process = gated.run_until_held(*ray)
    cluster.kill_node()
    try:
        gated.release()
        process.finish()
    finally:
        cluster.add_node()
    assert s3.contents(dest) == gated.expected


def test_a_driver_that_is_killed_and_run_again(s3, ray, gated, dest):
    process = gated.run_until_held(*ray)
    wait_for(lambda: s3.client.exists(f"{dest}/.refold/tasks"), "a marker")
    assert "another refold is writing" in gated.run().finish(2)
    process.kill()
    with pytest.raises(refold.DataError, match="unfinished rewrite"):
        refold.open(dest)
    gated.release()
    assert "resuming after" in gated.run(*ray).finish()
    assert s3.contents(dest) == gated.expected


def test_an_s3_server_that_is_restarted(s3, ray, gated, dest):
    process = gated.run_until_held(*ray)
    s3.stop()
    gated.release()
    time.sleep(2)  # So that requests do fail.
    s3.start()
    process.finish()
    assert s3.contents(dest) == gated.expected


@pytest.mark.parametrize("source", ["rlds", "lerobot"])
def test_fit_learns_the_same_state(command, ray, local, sources, tmp_path, source):
    steps = ["-t", "window: {keys: [action], future: 3}", "-t", NORMALIZE, "-t", "discretize: {keys: [action]}"]
    here = command("fit", local / source, *steps, "--out", "here.json").finish()
    there = command("fit", f"{sources}/{source}", *steps, "--out", "there.json", *ray).finish()
    assert (tmp_path / "there.json").read_bytes() == (tmp_path / "here.json").read_bytes()
    assert there.partition("Worst")[2] == here.partition("Worst")[2] != ""


def join_shards(folder):
    """Make one shard of all, which TFRecord allows by concatenation."""
    info, shards = json.loads((folder / "dataset_info.json").read_text()), sorted(folder.glob("*.tfrecord-*"))
    records = b"".join(shard.read_bytes() for shard in shards)
    for shard in shards:
        shard.unlink()
    (folder / f"{info['name']}-train.tfrecord-00000-of-00001").write_bytes(records)
    (split,) = info["splits"]
    split["shardLengths"] = [str(sum(map(int, split["shardLengths"])))]
    (folder / "dataset_info.json").write_text(json.dumps(info))


def test_one_huge_shard_keeps_both_nodes_busy(s3, command, ray, dest, tmp_path):
    episodes = [{"x": np.full((3 << 16, 8), number, np.float32)} for number in range(64)]
    source = tmp_path / "huge"
    refold.rewrite(refold.testing.make_dataset([refold.Field("x", shape=(8,))], episodes), source, to="rlds")
    join_shards(source)
    url = s3.upload(source, "s3://data/huge")
    (tmp_path / "gated_step.py").write_text(PLUGIN)
    (tmp_path / "gate_settings.py").write_text("FREE = 0")
    (tmp_path / "extra").write_text("0")
    (tmp_path / "gate").touch()
    process = command("run", url, dest, "--plugin", "gated_step", "-t", f"gated: {{folder: {tmp_path}}}", *ray)
    wait_for(lambda: len({note.name[:-37] for note in tmp_path.glob("held-*")}) == 2, "both nodes to work at once")
    (tmp_path / "gate").unlink()
    process.finish()
    assert [episode["x"][2, -1] for episode in refold.open(dest)] == list(range(64))
    # More numbers than one reply may hold.
    steps = recipe({"normalize": {"keys": ["x"]}})
    steps.save(tmp_path / "steps.json")
    command("fit", url, "--recipe", "steps.json", "--split", "train[:12]", "--out", "fitted.json", *ray).finish()
    assert refold.Recipe.load(tmp_path / "fitted.json").statistics()["x"]["mean"][0] == 5.5


SCRIPT = """
import sys, refold
sys.path.insert(0, "mine")
import far_steps

@refold.register("negate")
def negate(value):
    return -value

@refold.register("halve")
class Halve(refold.FieldTransform):
    by: float = 2
    def forward(self, value, field):
        return value / self.by

steps = [{"halve": {"keys": ["action"], "by": 4}}]
steps += [{"map": {"keys": ["action"], "function": name}} for name in ("negate", "shift")]
refold.rewrite(sys.argv[1], "out", refold.Recipe.from_dict(steps), engine="ray", address=sys.argv[2] or None)
"""


@pytest.mark.parametrize("is_local", [False, True])
def test_own_steps_from_a_script_and_from_a_module(cluster, local, tmp_path, is_local):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/far_helper.py").write_text("SHIFT = 3")
    text = "import refold, far_helper\n@refold.register('shift')\ndef shift(x):\n    return x + far_helper.SHIFT\n"
    (tmp_path / "mine/far_steps.py").write_text(text)
    (tmp_path / "script.py").write_text(SCRIPT)
    line = [sys.executable, "script.py", local / "rlds", "" if is_local else cluster.address]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    for found, given in zip(refold.open(tmp_path / "out"), refold.open(local / "rlds"), strict=True):
        np.testing.assert_allclose(found["action"], 3 - given["action"] / 4, rtol=1e-6)


def test_a_bad_episode_is_named_or_skipped_as_locally(s3, command, ray, local, dest, tmp_path):
    url = s3.upload(local / "rlds", "s3://data/damaged")
    shard = sorted(s3.client.glob(f"{url}/*.tfrecord-*"))[5]
    s3.client.pipe_file(shard, s3.client.cat_file(shard)[:-3])
    output = command("run", url, dest, *ray).finish(1)
    assert f"s3://{shard}, split 'train', episode 11: the shard is truncated" in output and "--skip-bad" in output
    command("run", url, dest, "--skip-bad", *ray).finish()
    command("run", url, "expected", "--skip-bad").finish()
    assert s3.contents(dest) == contents(tmp_path / "expected")


@pytest.mark.parametrize(
    "address", ["127.0.0.1:{port}", "ray://127.0.0.1:{port}", "{s3}", "http://127.0.0.1:8265", "nowhere"]
)
def test_an_unreachable_cluster_is_named_within_seconds(s3, command, sources, dest, address):
    began, address = time.monotonic(), address.format(port=free_port(), s3=s3.url.removeprefix("http://"))
    output = command("run", f"{sources}/rlds", dest, "--engine", "ray", "--address", address).finish(2)
    assert time.monotonic() - began < 25
    assert f"the Ray cluster {address!r} cannot be reached" in output and not s3.contents(dest)


def test_a_wrong_token_is_named(command, ray, sources, dest):
    assert "Set RAY_AUTH_TOKEN" in command("run", f"{sources}/rlds", dest, *ray, RAY_AUTH_TOKEN="wrong").finish(2)


def test_a_profile_stays_behind_and_the_message_says_so(command, ray, sources, dest, tmp_path):
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    profile = {"AWS_PROFILE": "lab", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys")}
    no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    output = command("run", f"{sources}/rlds", dest, *ray, **profile, **no_keys).finish(1)
    assert "on the Ray node" in output and "no profile" in output


def test_the_manuals_page(cli, s3, cluster, tmp_path, monkeypatch):
    s3.client.mkdir("my-bucket")
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    assert cli("demo", tmp_path / "refold-demo").status == 0
    run_examples(ROOT / "docs/scale.md", tmp_path)
    assert len(refold.open("s3://my-bucket/lerobot")) == len(refold.open(tmp_path / "refold-demo/reach", "train"))


def test_the_warnings_of_workers_are_printed_once(command, ray, sources, dest, tmp_path):
    (tmp_path / "grumbling.py").write_text(
        "import refold, warnings\nfrom refold.errors import warn\n"
        "@refold.register('grumble')\nclass Grumble(refold.FieldTransform):\n"
        "    def forward(self, value, field):\n"
        "        warn('it creaks')\n        warnings.warn(refold.RefoldWarning('it groans'))\n        return value\n"
    )
    flags = ["--plugin", tmp_path / "grumbling.py", "-t", "grumble: [action]", *ray]
    printed = command("run", f"{sources}/rlds", dest, *flags).finish()
    assert printed.count("warning: it creaks\n") == printed.count("warning: it groans\n") == 1, printed
