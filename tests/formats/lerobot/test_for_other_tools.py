"""What lerobot's tools and GR00T need of an output. tests/conformance runs lerobot's on it."""

import io
from fractions import Fraction

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import refold
from refold import Field
from refold.formats.lerobot import locating
from refold.testing import make_dataset
from tests.numbered import FRONT, draw, edit_info, read_json, read_lines, write_lines, write_numbered, write_video
from tests.support import recipe

pytestmark = pytest.mark.filterwarnings("ignore::refold.RefoldWarning")


def timing(path):
    with av.open(str(path)) as container:
        return [(p.time_base, p.pts, p.dts) for p in container.demux(video=0) if p.size]


@pytest.mark.parametrize(("fps", "kind"), [(5, "av1"), (30, "long"), (Fraction(30000, 1001), "h264"), (50, "hevc")])
def test_a_copy_counts_time_as_ffmpeg_does(tmp_path, fps, kind):
    """Three frames need less of a delay than the encoder has given them."""
    source = write_numbered(tmp_path / "in", [3], fps=10)
    (video,) = source.rglob("*.mp4")
    write_video(video, range(3), kind, fps)
    edit_info(source, fps=float(fps))
    refold.rewrite(source, tmp_path / "out")
    assert timing(next((tmp_path / "out").rglob("*.mp4"))) == timing(video)


def state_statistics(source, **changes):
    stats = {"min": 0, "max": 1, "mean": 0.3, "std": 0.2, **changes}
    stats = {name: [[[value]]] * 3 for name, value in stats.items()}
    count = len(read_lines(source / "meta/episodes.jsonl"))
    lines = [{"episode_index": e, "stats": {FRONT: stats}} for e in range(count)]
    write_lines(source / "meta/episodes_stats.jsonl", lines)


@pytest.mark.parametrize("is_stated", [False, True])
def test_every_episode_has_quantiles_of_its_camera(tmp_path, monkeypatch, is_stated):
    monkeypatch.setattr(locating, "_SHARD_BYTES", 1)
    monkeypatch.setattr("refold.formats.lerobot.writer._SAMPLED_EPISODES", 1)
    source = write_numbered(tmp_path / "in", [2, 2, 2], version="v2.1", first=63)
    if is_stated:
        state_statistics(source)
    refold.rewrite(source, tmp_path / "out", to="lerobot")
    refold.rewrite(tmp_path / "out", tmp_path / "again")
    lines, again = (pq.read_table(tmp_path / name / "meta/episodes").to_pylist() for name in ("out", "again"))
    for line, copied in zip(lines, again, strict=True):
        for name, level in (("q10", 20), ("q99", 220)):
            assert np.array(line[f"stats/{FRONT}/{name}"]) == pytest.approx(np.full((3, 1, 1), level / 255), abs=0.03)
            assert copied[f"stats/{FRONT}/{name}"] == line[f"stats/{FRONT}/{name}"]


@pytest.mark.parametrize("changes", [{"std": 0}, {"std": 1e-6}, {"max": 0, "mean": 0, "std": 0}, {"max": 0.1}])
def test_a_cameras_impossible_statistics_are_measured_anew(tmp_path, changes):
    source = write_numbered(tmp_path / "in", [4, 4], version="v2.1", first=60)
    state_statistics(source, **changes)
    refold.rewrite(source, tmp_path / "out")
    pixels = np.stack([draw(number) for number in range(60, 68)]) / 255
    assert np.ravel(read_json(tmp_path / "out/meta/stats.json")[FRONT]["std"]) == pytest.approx(pixels.std(), abs=0.01)
    line = read_lines(tmp_path / "out/meta/episodes_stats.jsonl")[1]
    assert np.ravel(line["stats"][FRONT]["std"]) == pytest.approx(pixels[4:].std(), abs=0.01)


def test_depth_has_statistics_of_three_channels_in_v21(tmp_path):
    key, depth = "observation.images.depth", np.arange(128, dtype=np.uint16).reshape(2, 8, 8, 1)
    source = make_dataset([Field(key, "depth", "uint16", (8, 8, 1), unit="mm")], [{key: depth}])
    refold.rewrite(source, tmp_path / "out", to="lerobot-v2.1", fps=5)
    assert read_lines(tmp_path / "out/meta/episodes_stats.jsonl")[0]["stats"][key]["mean"] == [[[63.5]]] * 3


def test_a_missing_picture_is_black_for_lerobot_and_missing_for_refold(tmp_path):
    source = make_dataset([Field(FRONT, "image", "uint8", (64, 96, 3), "png")], [{FRONT: [None, draw(5)]}])
    with pytest.warns(refold.RefoldWarning, match=f"no picture in '{FRONT}'"):
        refold.rewrite(source, tmp_path / "out", to="lerobot", fps=5, images=True)
    cells = pq.read_table(tmp_path / "out/data")[FRONT].to_pylist()
    np.testing.assert_array_equal([Image.open(io.BytesIO(cell["bytes"])) for cell in cells], [draw(5) * 0, draw(5)])
    assert cells[0]["path"] == "refold:no-picture"  # Stored datasets hold this mark, so it cannot change.
    assert refold.open(tmp_path / "out")[0].frame(0)[FRONT] is None


def with_joints(names):
    fields = [Field(key, shape=(len(names),), names=names, role=key) for key in ("state", "action")]
    values = {field.key: np.zeros((2, len(names)), np.float32) for field in fields}
    return make_dataset([*fields, Field(FRONT, "image", "uint8", (64, 96, 3))], [{**values, FRONT: [draw(1)] * 2}])


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        (["shoulder_pan.pos", "elbow_flex.pos", "gripper.pos"], {"single_arm": (0, 2), "gripper": (2, 3)}),
        (
            ["kLeftElbow", "left_gripper", "right_j0", "right_j1"],
            {"left_arm": (0, 1), "left_gripper": (1, 2), "right_arm": (2, 4)},
        ),
        (["x", "gripper", "y"], None),
        (["speed", "turn"], None),
    ],
)
def test_v21_gets_a_modality_file_from_roles_and_names(tmp_path, names, parts):
    refold.rewrite(with_joints(names), tmp_path / "out", to="lerobot-v2.1", fps=5)
    modality = read_json(tmp_path / "out/meta/modality.json")
    for section in ("state", "action"):
        spans = {name: (entry["start"], entry["end"]) for name, entry in modality[section].items()}
        assert spans == (parts or {section: (0, len(names))})
    assert modality["video"] == {"front": {"original_key": FRONT}}
    assert modality["annotation"] == {"human.task_description": {"original_key": "task_index"}}


def test_a_made_modality_file_follows_steps_and_hinders_no_merge(tmp_path):
    for to in ("lerobot", "lerobot-v2.1"):
        refold.rewrite(with_joints(["elbow", "wrist", "gripper"]), tmp_path / to, to=to, fps=5)
    assert not (tmp_path / "lerobot/meta/modality.json").exists()
    assert refold.rewrite([tmp_path / "lerobot", tmp_path / "lerobot-v2.1"], tmp_path / "both")
    assert len(refold.open(tmp_path / "both")) == 2
    steps = recipe({"slice": {"key": "action", "into": {"action": [1, 3]}}})
    refold.rewrite(tmp_path / "lerobot-v2.1", tmp_path / "cut", steps)
    expected = {"single_arm": {"start": 0, "end": 1}, "gripper": {"start": 1, "end": 2}}
    assert read_json(tmp_path / "cut/meta/modality.json")["action"] == expected
