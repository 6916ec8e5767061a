"""The real Hub client, against a stand-in on the loopback of a network namespace of its own."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from refold import UsageError
from refold.storage.hub.address import Address
from scripts.environments import run_offline
from tests.numbered import FRONT, assert_holds, runs, write_numbered

LAB, MIB = "hf://datasets/lab", 1 << 20
LARGE_VIDEO = f"videos/{FRONT}/chunk-000/file-000.mp4"
SCRIPTS = {
    "other program": """
import huggingface_hub
huggingface_hub.snapshot_download("lab/fetched", repo_type="dataset")
""",
    "pickled": f"""
import pickle, refold
dataset = pickle.loads(pickle.dumps(refold.open("{LAB}/whole")))
print(dataset[1]["number"].tolist(), dataset.reader.is_remote)
""",
    "any parts": f"""
import random
from refold.storage.hub.locating import locate
right, rng = open(__file__ + ".bin", "rb").read(), random.Random(0)
file = locate("{LAB}/noise", "dataset") / "noise.bin"
stream, ranges = file.open(), file.ranges()
for start in [{MIB} - 5, len(right) - 5, len(right) + 5, *(rng.randrange(len(right)) for _ in range(20))]:
    stream.seek(start)
    assert file.read(start, 999) == ranges.read(start, 999) == stream.read(999) == right[start : start + 999]
""",
    "own format": f"""
import numpy, refold
@refold.register("arrays_on_the_hub")
class Arrays(refold.Format):
    def recognises(self, location):
        return (location / "episode.npz").exists()
    def episodes(self, location):
        return [dict(numpy.load(f"{{location}}/episode.npz"))]
dataset = refold.open("{LAB}/arrays")
print(dataset.reader.name, dataset[0]["action"].tolist())
""",
}

pytestmark = pytest.mark.slow


def serve(served):
    write_numbered(served / "cubes/main/arm", [3, 4])
    write_numbered(served / "whole/main", [2, 5], version="v2.1")
    for copy in ("whole/v2.1", "fetched/main", "limited/main", "broken/main"):
        shutil.copytree(served / "whole/main", served / copy)
    write_numbered(served / "many/main", [2] * 12, version="v2.1")
    for count, revision in enumerate(["main", "v2.1", "v3.0", "refs%2Fpr%2F1", "fix%2Fgripper"], 1):
        write_numbered(served / "tagged" / revision, [2] * count)
    write_numbered(served / "large/main", [3, 4], rollovers={FRONT: [1]})
    with (served / "large/main" / LARGE_VIDEO).open("ab") as video:
        video.write((8 * MIB).to_bytes(4, "big") + b"free" + bytes(8 * MIB - 8))
    for count, revision in enumerate(["main", "v2.0", "refs%2Fconvert%2Fparquet"], 1):
        (served / "table" / revision / "rows").mkdir(parents=True)
        pq.write_table(pa.table({"x": range(count)}), served / "table" / revision / "rows/all.parquet")
    for name in ("noise", "arrays"):
        (served / name / "main").mkdir(parents=True)
    (served / "noise/main/noise.bin").write_bytes(np.random.default_rng(0).bytes(6 * MIB + 7))
    np.savez(served / "arrays/main/episode.npz", action=np.ones((2, 1)))


def inspect(address, **fault):
    return {"command": ["inspect", address if "://" in address else f"{LAB}/{address}", "--json"], "fault": fault}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    serve(root / "served/lab")
    for name, script in SCRIPTS.items():
        (root / name).write_text(script)
    (root / "any parts.bin").symlink_to(root / "served/lab/noise/main/noise.bin")
    return root


def run_steps(root, steps, *flags):
    script = Path(__file__).with_name("hub_stand_in.py")
    return json.loads(run_offline(sys.executable, script, root, json.dumps(steps, default=str), *flags))


@pytest.fixture(scope="module")
def online(root):
    def run(source, name, *flags, **fault):
        return {"command": ["run", f"{LAB}/{source}", root / name, "--to", "lerobot", *flags], "fault": fault}

    def limit(at, times, **headers):
        return {"at": at, "times": times, "status": 429, "headers": headers}

    steps = {
        "run": run("whole", "out"),
        "again": inspect("whole"),
        "one episode": run("many", "one", "--split", "train[5:6]"),
        **{address: inspect(address) for address in [*EPISODES, *MISTAKES, "large"]},
        "long wait": inspect("limited", **limit("/tree/", 1, **{"Retry-After": "3600"})),
        "long wait for a file": inspect("limited", **limit("/resolve/", 9, RateLimit='"resolvers";r=0;t=900')),
        "no end of waiting": inspect("limited", **limit("HEAD .*info.json", 99)),
        "short wait": inspect("limited", **limit("/refs", 2, RateLimit='"api";r=0;t=20')),
        "wait for a file": run("limited", "waited", **limit("/cdn/.*1.mp4", 1, **{"Retry-After": "3"})),
        "refused file": run("broken", "skipped", "--skip-bad", at="1.mp4", times=99, status=403),
        "hub is down": inspect("tagged", at="/api/", times=99, status=500),
        **{name: {"script": root / name} for name in SCRIPTS},
    }
    return run_steps(root, steps)


@pytest.fixture(scope="module")
def offline(root, online):
    steps = {address: inspect(address) for address in [*EPISODES, "large", "fetched", "other"]}
    steps["run"] = {"command": ["run", f"{LAB}/whole", root / "offline", "--to", "lerobot"]}
    steps["unfetched"] = {"command": ["run", f"{LAB}/many", root / "unfetched", "--to", "lerobot", "--skip-bad"]}
    return run_steps(root, steps, "--offline")


def facts(result):
    assert result["status"] == 0, result
    return json.loads(result["out"])


def test_a_dataset_is_fetched_once_into_the_clients_cache(root, online):
    assert online["run"]["status"] == 0 and "tag" not in online["run"]["err"], online["run"]
    assert_holds(root / "out", runs([2, 5]))
    (snapshot,) = (root / "home/hub/datasets--lab--whole/snapshots").iterdir()
    files = filter(Path.is_file, snapshot.rglob("*"))
    assert online["run"]["sent"] == {str(file.relative_to(snapshot)): file.stat().st_size for file in files}
    assert online["again"]["requests"] == ["refs", "revision", "revision"]
    assert facts(online["again"])["name"] == "whole"
    assert facts(online["again"])["path"] == f"{LAB}/whole@{snapshot.name}"
    assert online["pickled"]["out"] == "[2, 3, 4, 5, 6] False\n"


def test_only_what_is_read_is_fetched(root, online):
    assert online["one episode"]["status"] == 0, online["one episode"]
    assert_holds(root / "one", [range(10, 12)])
    # The first and the last files tell the schema.
    episodes = {Path(name).stem for name in online["one episode"]["sent"] if "episode_0" in name}
    assert episodes <= {"episode_000000", "episode_000005", "episode_000011"}
    videos = {name: size for name, size in online["large"]["sent"].items() if name.endswith(".mp4")}
    assert facts(online["large"])["splits"] == {"train": 2} and videos == {LARGE_VIDEO: MIB}


def test_parts_of_a_large_file_are_right_before_and_after_it_is_fetched_whole(online):
    assert online["any parts"]["sent"] == {"noise.bin": (3 * MIB + 7) + (6 * MIB + 7)}


def test_a_users_own_format_gets_a_path_on_the_disk(online):
    assert online["own format"]["out"] == "arrays [[1.0], [1.0]]\n"


EPISODES = {
    "cubes@main/arm": 2,
    "tagged": 3,
    "tagged@main": 1,
    "tagged@v2.1/": 2,
    "tagged@refs/pr/1": 4,
    "tagged@refs%2Fpr%2F1": 4,
    "tagged@fix%2Fgripper": 5,
    "table/rows/all.parquet": 1,
    "table@v2.0/rows/all.parquet": 2,
    "table@refs/convert/parquet/rows/all.parquet": 3,
}


@pytest.mark.parametrize("address", EPISODES)
def test_the_revision_is_the_one_named_or_else_lerobots(online, offline, address):
    for results in (online, offline):
        assert sum(facts(results[address])["splits"].values()) == EPISODES[address]
    said = online[address]["err"] + online[address]["out"]
    assert ("is read at its tag v3.0" in said and f"{LAB}/tagged@main" in said) == (address == "tagged")


def test_what_was_read_opens_offline(root, online, offline):
    assert not any(result["requests"] for result in offline.values())
    assert offline["run"]["status"] == 0, offline["run"]
    assert_holds(root / "offline", runs([2, 5]))
    assert facts(offline["large"]) == facts(online["large"])
    assert facts(offline["fetched"])["splits"] == {"train": 2}
    assert facts(online["hub is down"])["splits"] == {"train": 3}
    assert "from the cache" in online["hub is down"]["err"] + online["hub is down"]["out"]


def test_a_file_that_cannot_be_fetched_is_never_skipped_as_bad(online, offline):
    for result in (offline["other"], offline["unfetched"]):
        assert result["status"] == 1 and "HF_HUB_OFFLINE is set" in result["err"], result
    assert online["refused file"]["status"] == 1 and "HF_TOKEN" in online["refused file"]["err"]


def test_a_limit_on_requests_is_waited_for_within_a_bound(root, online):
    assert online["short wait"]["status"] == 0 and online["short wait"]["waits"] == [21, 21]
    assert online["wait for a file"]["waits"] == [3]
    assert_holds(root / "waited", runs([2, 5]))
    for name, waits in {"long wait": [], "long wait for a file": [], "no end of waiting": [2, 4, 8, 16]}.items():
        assert online[name]["status"] == 1 and online[name]["waits"] == waits, online[name]
        assert "limits how many requests" in online[name]["err"] and "HF_TOKEN" in online[name]["err"]
    assert "3600 s" in online["long wait"]["err"]


MISTAKES = {
    "other": "HF_TOKEN",
    "whole@v9": "no such revision",
    "cubes/arms": "there is nothing at",
    "wh ole": "no valid name",
    "hf://lab/whole": "hf://datasets/OWNER/NAME",
    "hf://datasets/whole": "hf://datasets/OWNER/NAME",
    "hf://buckets/lab/whole": "storage bucket",
}


@pytest.mark.parametrize("address", MISTAKES)
def test_a_wrong_address_is_explained(online, address):
    assert online[address]["status"] == 2 and MISTAKES[address] in online[address]["err"], online[address]


def test_an_address_may_name_a_model():
    address = Address.parse("hf://lab/policy@refs/pr/12/config.json")
    assert address == ("model", "lab/policy", "refs/pr/12", "config.json")
    assert Address.parse(str(address)) == address
    with pytest.raises(UsageError, match="cannot read"):
        Address.parse("hf://lab/policy/../other")
