"""The check on real datasets, as they are and with faults planted in copies."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import refold
from tests.check.planting import assert_fixes, findings, places, write
from tests.formats.rlds.records import edit_example, edit_json
from tests.support import sample_folders

# Each was compared with the data.
TRUE_FINDINGS = {
    "rlds/bridge": ["black-camera", "empty-instruction"],
    "rlds/bridge_dataset": ["black-camera", "constant-dimension", "split-leak"],
    "rlds/robomimic_mg": ["constant-dimension", "outlier", "outlier"],
    "rlds-schemas/kitchen_sink": ["empty-episode", "missing-values", "missing-values"],
    "lerobot/droid_irregular_v30": ["constant-dimension", *["irregular-source"] * 4],
    "lerobot/gr00t_sim_v20": ["metadata-mismatch", *["constant-dimension"] * 2, "irregular-source"],
    "lerobot/synth_image_depth_v30": ["constant-dimension"],
    "tables/penguins.csv": ["missing-values"] * 5,
}
SAMPLES = [
    *sample_folders("dataset_info.json", "rlds", "rlds-schemas"),
    *sample_folders("meta/info.json", "lerobot"),
    *("coco/captions.json", "coco/instances.json", "coco/images", "tables/penguins.csv"),
]


@pytest.mark.parametrize("name", SAMPLES)
def test_untouched_samples_give_only_true_findings(cli, samples, name):
    expected = TRUE_FINDINGS.get("/".join(name.split("/")[:2]), [])
    assert [finding["code"] for finding in findings(cli, samples / "data" / name)] == expected


def test_the_lines_offered_for_bridge_fix_it(cli, samples, tmp_path):
    source = samples / "data/rlds/bridge_dataset"
    black, _, leak = findings(cli, source)
    assert (black["field"], leak["episodes"]) == ("observation/image_3", {"val": list(range(25))})
    for finding in (black, leak):
        assert_fixes(cli, source, finding, tmp_path)


def test_faults_planted_in_bridge_are_each_found_at_their_place(cli, samples, tmp_path):
    camera, state, text = "observation/image_0", "observation/state", "language_instruction"
    bridge = refold.open(samples / "data/rlds/bridge_dataset", "train")
    episodes = [{key: episode[key] for key in (camera, state, "action", text)} for episode in bridge]
    episodes[1]["action"][6, 2] = np.nan
    episodes[2][camera][:] = 0
    episodes[3][camera][:] = 128
    episodes[4][camera][3:] = episodes[4][camera][3]
    episodes[5][state][8, 1] = 50
    episodes[6]["action"] = episodes[6][state]
    for key in (state, "action"):
        episodes[7][key][:5] = episodes[7][key][0]
        episodes[8][key][5:] = episodes[8][key][5]
    episodes[9][text] = [""] * 10
    episodes[11] = episodes[10]
    fields = [bridge.schema[key].replace(native={}) for key in episodes[0]]
    found = findings(cli, write(tmp_path / "source", {"train": episodes, "val": episodes[12:13]}, fields))
    assert [(f["code"], f["episode"], f["field"], f["frame"]) for f in found] == [
        ("not-finite", 1, "action", 6),
        ("black-camera", 2, camera, 0),
        ("constant-camera", 3, camera, 0),
        ("frozen-camera", 4, camera, 3),
        ("outlier", 5, state, 8),
        ("action-copies-state", 6, "action", None),
        ("idle-start", 7, "action", 0),
        ("idle-end", 8, "action", 5),
        ("empty-instruction", 9, text, 0),
        ("duplicate-episode", 11, None, None),
        ("split-leak", 0, None, None),
    ]


@pytest.fixture
def copy(samples, tmp_path):
    def make(name):
        folder = shutil.copytree(samples / "data" / name, tmp_path / "source", copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
        return folder

    return make


def jpeg(side):
    buffer = io.BytesIO()
    Image.effect_noise((side, side), 60).convert("RGB").save(buffer, "JPEG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("code", "damage", "flags"),
    [
        ("undecodable-frame", lambda data: b"not a picture", ()),
        ("undecodable-frame", lambda data: data[:-200], ()),
        ("undecodable-frame", lambda data: data[:-300] + b"\xff\xc4" * 149 + data[-2:], ("--full",)),
        ("metadata-mismatch", lambda data: jpeg(32), ()),
    ],
)
def test_one_bad_frame_of_bridge(cli, samples, tmp_path, code, damage, flags):
    source = tmp_path / "source"
    refold.rewrite(refold.open(samples / "data/rlds/bridge_dataset", "train[:3]"), source)
    shard = sorted(source.glob("*-train.tfrecord-*"))[0]

    def change(lists):
        frames = lists["steps/observation/image_1"][1]
        frames[4] = damage(frames[4])

    edit_example(shard, 1, change)
    found = findings(cli, source, *flags)
    assert places(found, code) == [("train", 1, "observation/image_1", 4)]
    assert_fixes(cli, source, found[0], tmp_path)


def test_wrong_totals_and_stale_statistics_of_lerobot(cli, copy):
    source = copy("lerobot/synth_image_v30")
    edit_json(source / "meta/info.json", lambda info: info.update(total_frames=40))
    edit_json(source / "meta/stats.json", lambda stats: stats["action"].update(max=[1, 1]))
    found = findings(cli, source)
    assert [(f["code"], f["field"]) for f in found] == [("metadata-mismatch", None), ("stale-statistics", "action")]


def test_an_episode_of_another_length_than_it_declares(cli, copy):
    source = copy("lerobot/synth_image_v21")
    lines = [json.loads(line) for line in (source / "meta/episodes.jsonl").read_text().splitlines()]
    lines[1]["length"] += 2
    (source / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert ("train", 1, None, None) in places(findings(cli, source), "metadata-mismatch")


def test_videos_that_belong_to_other_episodes(cli, copy, tmp_path):
    source = copy("lerobot/g1_av1_v21")
    first, second, _ = sorted(source.rglob("*.mp4"))
    one, other = first.read_bytes(), second.read_bytes()
    first.write_bytes(other)
    second.write_bytes(one)
    found = findings(cli, source)
    assert [(f["code"], f["episode"]) for f in found] == [("video-out-of-step", 0), ("video-out-of-step", 1)]
    assert_fixes(cli, source, found[0], tmp_path)


def test_a_gap_in_lerobots_time_stamps(cli, copy):
    import pyarrow as pa
    import pyarrow.parquet as pq

    source = copy("lerobot/synth_image_v21")
    file = sorted(source.glob("data/*/*.parquet"))[2]
    table = pq.read_table(file)
    late = table["timestamp"].to_numpy() + np.float32(0.5) * (np.arange(len(table)) >= 5)
    pq.write_table(table.set_column(table.column_names.index("timestamp"), "timestamp", pa.array(late)), file)
    assert places(findings(cli, source), "timestamp-gap") == [("train", 2, "timestamp", 5)]


def test_a_missing_and_a_corrupt_photograph(cli, copy):
    source = copy("coco")
    names = [image["file_name"] for image in json.loads((source / "instances.json").read_text())["images"]]
    (source / "images" / names[1]).unlink()
    (source / "images" / names[4]).write_bytes((source / "images" / names[4]).read_bytes()[:9000])
    found = findings(cli, source / "instances.json", "--html", source / "report.html")
    assert [(f["code"], f["episode"]) for f in found] == [("unreadable", 1), ("undecodable-frame", 4)]
