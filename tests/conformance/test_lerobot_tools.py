"""lerobot's own tools work on our outputs, and give the right values. One process of lerobot does it all."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import refold
from tests.conformance.test_lerobot import NEW, ask
from tests.numbered import FRONT, assert_holds, edit_info, read_json, runs, write_numbered
from tests.support import psnr, recipe

OUTPUTS = ["copy", "encoded", "converted"]
RENUMBERED = ("index", "episode_index", "task_index")
RECORDED = 3
LENGTHS = [7, 1, 9, 4]


def without_matrices(sample, folder):
    """With pandas 3, lerobot's tools fail on any feature of several axes, in its own recordings too."""
    shutil.copytree(sample, folder)
    features = read_json(folder / "meta/info.json")["features"]
    gone = [key for key, own in features.items() if own["dtype"] != "video" and len(own["shape"]) > 1]
    edit_info(folder, features={key: own for key, own in features.items() if key not in gone})
    for file in folder.glob("data/*/*"):
        pq.write_table(pq.ParquetFile(file).read().drop_columns(gone).replace_schema_metadata(), file)
    for file in folder.glob("meta/episodes/*/*"):
        lines = pq.ParquetFile(file).read()
        pq.write_table(
            lines.drop_columns([name for name in lines.column_names if set(name.split("/")) & set(gone)]), file
        )
    return folder


@pytest.fixture(scope="module")
def root(samples, tmp_path_factory):
    root = tmp_path_factory.mktemp("tools")
    source = without_matrices(samples / "data/lerobot/synth_multicam_depth_v30", root / "source")
    refold.rewrite(source, root / "copy")
    refold.rewrite(source, root / "encoded", recipe({"trim": {"start": 5}}))
    steps = recipe({"filter": {"episodes": ["0..2"]}}, {"trim": {"stop": 4}}, {"resize": {"size": [64, 64]}})
    bridge = refold.open(samples / "data/rlds/bridge_dataset", "train")
    refold.rewrite(bridge, root / "converted", steps, to="lerobot", fps=5)
    refold.rewrite(source, root / "v2.1", to="lerobot-v2.1")
    for kind in ("av1", "long"):
        write_numbered(root / kind, LENGTHS, kind, aligned=False)
        refold.rewrite(root / kind, root / f"{kind} v2.1", to="lerobot-v2.1")
    return root


@pytest.fixture(scope="module")
def results(root):
    requests = {(name, "upgrade"): {"folder": root / name} for name in ("v2.1", "av1 v2.1", "long v2.1")}
    for name in OUTPUTS:
        folder = root / name
        requests[name, "merge"] = {"folders": [root / own for own in merged_with(name)]}
        requests[name, "delete"] = {"folder": folder, "episodes": [1]}
        requests[name, "split"] = {"folder": folder, "splits": {"train": [0, 1], "val": [2]}}
        requests[name, "resume"] = {"folder": folder, "frames": RECORDED}
        requests[name, "statistics"] = {"folder": folder}
    asked = [{"call": call, "to": root / f"{name} {call}", **own} for (name, call), own in requests.items()]
    answers = dict(zip(requests, ask(NEW, asked), strict=True))

    def result(name, call):
        assert "error" not in answers[name, call], answers[name, call]["error"]
        return answers[name, call]

    return result


def merged_with(name):
    """lerobot itself recorded the source."""
    return [name, name] if name == "converted" else [name, "source", name]


def assert_has(result, episodes, more=0):
    """Its items are these episodes' frames, and its statistics theirs. `more` other frames may follow."""
    frames = [episode.frame(t) for episode in episodes for t in range(len(episode))]
    assert len(result["items"]) == len(frames) + more
    for item, frame in zip(result["items"], frames, strict=False):
        for key, field in episodes[0].schema.items():
            if field.kind == "image" and not field.per_episode:
                assert psnr(item[key], frame[key] + 1e-9) > 60, key
            elif key not in RENUMBERED and not field.per_episode:
                np.testing.assert_array_equal(item[key], frame[key], key)
    actions = np.array([item["action"] for item in result["items"]], float)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(result["stats"]["action"][name], getattr(actions, name)(axis=0), 1e-4, 1e-5)
    for key, field in episodes[0].schema.items():
        if field.kind in ("image", "depth") and not field.per_episode:
            mean = np.mean([item[key] for item in result["items"]]) / (255 if field.kind == "image" else 1)
            assert np.mean(result["stats"][key]["mean"]) == pytest.approx(mean, rel=0.05, abs=0.01), key


@pytest.mark.parametrize("name", OUTPUTS)
def test_merge(root, results, name):
    assert_has(results(name, "merge"), [episode for own in merged_with(name) for episode in refold.open(root / own)])


@pytest.mark.parametrize("name", OUTPUTS)
def test_delete_and_split(root, results, name):
    first, second, third = refold.open(root / name)
    assert_has(results(name, "delete"), [first, third])
    assert_has(results(name, "split")["train"], [first, second])
    assert_has(results(name, "split")["val"], [third])


@pytest.mark.parametrize("name", OUTPUTS)
def test_recording_more(root, results, name):
    result = results(name, "resume")
    assert_has(result, list(refold.open(root / name)), more=RECORDED)
    for item in result["items"][-RECORDED:]:
        assert (item["task"], int(item["episode_index"]), set(item["action"].tolist())) == ("wave", 3, {100})


@pytest.mark.parametrize("name", OUTPUTS)
def test_its_statistics_agree_with_ours(root, results, name):
    ours, theirs = read_json(root / name / "meta/stats.json"), results(name, "statistics")
    cameras = [key for key, field in refold.open(root / name).schema.items() if field.kind == "image"]
    for statistic in ("mean", "std"):
        for own in theirs.values():
            np.testing.assert_allclose(own["action"][statistic], ours["action"][statistic], 1e-3, 1e-5)
        for key in cameras:
            np.testing.assert_allclose(theirs["measured"][key][statistic], ours[key][statistic], atol=0.02)


def test_its_converter_takes_our_v21(root, results):
    assert_has(results("v2.1", "upgrade"), list(refold.open(root / "v2.1")))
    for kind in ("av1", "long"):
        pictures = [item[FRONT] for item in results(f"{kind} v2.1", "upgrade")["items"]]
        np.testing.assert_array_equal(pictures, np.concatenate([own[FRONT] for own in refold.open(root / kind)]))
    assert_holds(root / "av1 v2.1 upgrade", runs(LENGTHS))
