"""A plain copy changes nothing. Source and copy are compared with pyarrow, PyAV and json alone."""

import datetime
import struct
import warnings

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refold
from refold.formats.lerobot import locating
from refold.testing import make_dataset
from refold.utils.threads import same_scheduling
from tests.numbered import (
    ENCODERS,
    FRONT,
    SIZE,
    edit_info,
    packets_in,
    read_json,
    read_lines,
    write_lines,
    write_numbered,
)
from tests.support import contents, recipe

pytestmark = pytest.mark.filterwarnings("ignore::refold.RefoldWarning")

ROWS, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{FRONT}/chunk-000/file-000.mp4"
KINDS = list(ENCODERS)
CAMERAS = [
    {"shape": [*SIZE, 3], "names": ["height", "width", "channel"]},
    {"shape": [3, *SIZE], "names": ["channels", "height", "width"]},
    {"shape": [*SIZE, 3], "names": None},
    {"shape": [*SIZE, 3]},
]
TURNS = [(1, 0, 0, 1), (-1, 0, 0, -1), (0, 1, -1, 0), (-1, 0, 0, 1)]
ARRAYS = {
    "observation.touch": ("uint8", (8, 8, 3)),
    "observation.rgb_patch": ("uint8", (2, 2, 1)),
    "observation.depth_grid": ("float32", (6, 6)),
    "observation.depth_cells": ("uint16", (6, 6, 1)),
    "observation.packet": ("uint8", (5,)),
}
OF_EPISODES = {
    "starts": (lambda e: list(range(e)), pa.list_(pa.int32())),
    "times": (lambda e: [0.5] * (e + 1), pa.list_(pa.float32())),
    "pair": (lambda e: [e, 2], pa.list_(pa.int64())),
    "boxes": (lambda e: [[1, e]] * e, pa.list_(pa.list_(pa.int64()))),
    "stages": (lambda e: ["reach", "lift"][:e] if e else None, pa.list_(pa.string())),
    "plan": (lambda e: {"skill": "pick", "end": e}, pa.struct([("skill", pa.string()), ("end", pa.int16())])),
    "day": (lambda e: datetime.datetime(2024, 1, 1 + e, 12), pa.timestamp("us")),
    "blob": (lambda e: bytes([255, e]), pa.binary()),
    "grade": (lambda e: e, pa.int8()),
}


def film(path, count, kind, rng, is_bt709):
    """Noise, of which any lossy encoding changes something."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(ENCODERS[kind][0], 10, dict(ENCODERS[kind][1]))
        (stream.height, stream.width), stream.codec_context.thread_count = SIZE, 1
        if is_bt709:
            stream.codec_context.colorspace = 1
        with same_scheduling():
            container.start_encoding()
        scene = rng.integers(0, 256, (SIZE[0] // 4, SIZE[1] // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, number, 1), "rgb24")))
        container.mux(stream.encode())


def generate(folder, seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    lengths = rng.integers(1, 12, 5).tolist()
    write_numbered(folder, lengths)
    film(folder / VIDEO, sum(lengths), kind, rng, is_bt709=seed % 4 < 2)
    data, (a, b, c, d) = bytearray((folder / VIDEO).read_bytes()), np.array(TURNS[seed % len(TURNS)]) << 16
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    (folder / VIDEO).write_bytes(data)

    features, rows = read_json(folder / "meta/info.json")["features"], pq.read_table(folder / ROWS)
    details = {"video.fps": 10, "video.is_depth_map": False, "camera.serial": "A7"}
    features[FRONT] = {"dtype": "video", **rng.choice(CAMERAS), str(rng.choice(["info", "video_info"])): details}
    for key in rng.choice(list(ARRAYS), 3, replace=False).tolist():
        dtype, shape = ARRAYS[key]
        nested = pa.from_numpy_dtype(np.dtype(dtype))
        for _ in shape:
            nested = pa.list_(nested)
        rows = rows.append_column(key, pa.array(rng.integers(0, 256, (len(rows), *shape)).tolist(), nested))
        features[key] = {"dtype": dtype, "shape": list(shape), "names": None, "info": {"sensor": key}}
    pq.write_table(rows, folder / ROWS)
    edit_info(folder, features=features)
    lines = pq.read_table(folder / EPISODES)
    for name, (value, own) in OF_EPISODES.items():
        lines = lines.append_column(name, pa.array(map(value, range(len(lengths))), own))
    pq.write_table(lines, folder / EPISODES)
    return lengths


def table(folder, pattern):
    return pa.concat_tables(pq.ParquetFile(path).read() for path in sorted(folder.glob(pattern)))


def footage(folder):
    """Every frame of every file: its pixels, and how a player turns it."""
    found = []
    for path in sorted(folder.rglob("*.mp4")):
        with av.open(str(path)) as container:
            found += [(f.to_ndarray(format="rgb24").tobytes(), f.rotation) for f in container.decode(video=0)]
    return found


def footage_by_episode(folder):
    """As lerobot finds it, by the times in the table of episodes."""
    found = []
    for line in table(folder, "meta/episodes/*/*").to_pylist():
        start, stop = (round(line[f"videos/{FRONT}/{end}_timestamp"] * 10) for end in ("from", "to"))
        with av.open(str(folder / VIDEO.replace("file-000", f"file-{line[f'videos/{FRONT}/file_index']:03}"))) as video:
            found.append([frame.to_ndarray(format="rgb24").tobytes() for frame in video.decode(video=0)][start:stop])
    return found


@pytest.mark.parametrize("seed", range(12))
def test_a_plain_copy_changes_nothing(tmp_path, monkeypatch, seed):
    source, copy = tmp_path / "source", tmp_path / "copy"
    generate(source, seed)
    if seed >= len(KINDS):
        monkeypatch.setattr(locating, "_SHARD_BYTES", 1)  # A task for each episode.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        refold.rewrite(source, copy, workers=2)
    assert not [warning for warning in caught if "encoded again" in str(warning.message)]
    assert read_json(copy / "meta/info.json")["features"] == read_json(source / "meta/info.json")["features"]
    assert table(copy, "data/*/*").to_pydict() == table(source, "data/*/*").to_pydict()
    new, old = (table(folder, "meta/episodes/*/*").select(["tasks", *OF_EPISODES]) for folder in (copy, source))
    assert new.equals(old)
    assert packets_in(copy) == packets_in(source) and footage(copy) == footage(source)
    assert footage_by_episode(copy) == footage_by_episode(source)


@pytest.mark.parametrize("to", ["lerobot", "lerobot-v2.1"])
@pytest.mark.parametrize("seed", [seed for seed, kind in enumerate(KINDS) if kind != "mpeg4"])
def test_a_filter_and_a_change_of_version_keep_every_pixel_and_no_other(tmp_path, seed, to):
    source, kept = tmp_path / "source", [0, 1, 3, 4]
    episode_of = np.repeat(range(5), generate(source, seed))
    steps = recipe({"filter": {"episodes": kept}}, {"drop": ["episode/blob"]})
    refold.rewrite(source, tmp_path / "out", steps, 1, to=to)
    assert footage(tmp_path / "out") == [own for own, e in zip(footage(source), episode_of, strict=True) if e in kept]
    if to == "lerobot":
        assert footage_by_episode(tmp_path / "out") == [footage_by_episode(source)[e] for e in kept]
        refold.rewrite(source, tmp_path / "again", steps, 3)
        assert contents(tmp_path / "again") == contents(tmp_path / "out")
    else:
        assert [line["starts"] for line in read_lines(tmp_path / "out/meta/episodes.jsonl")] == [
            list(range(e)) for e in kept
        ]


def test_av1_is_encoded_again_only_beyond_its_outer_key_frames(tmp_path):
    source = write_numbered(tmp_path / "in", [3, 10, 3], "av1", aligned=False)
    refold.rewrite(source, tmp_path / "out", recipe({"filter": {"episodes": [1]}}))
    assert packets_in(tmp_path / "out")[1:-1] == packets_in(source)[4:12]
    assert footage(tmp_path / "out") == footage(source)[3:13]


def test_lists_and_dicts_of_v21_become_columns_of_their_own_type(tmp_path, monkeypatch):
    monkeypatch.setattr(locating, "_SHARD_BYTES", 1)
    source = write_numbered(tmp_path / "in", [2, 2, 2], version="v2.1")
    more = {"starts": [[], [1], [0, 1]], "times": [[1], None, [0.5, 2]], "odd": [{"a": 1}, {"b": 2}, {}]}
    lines = read_lines(source / "meta/episodes.jsonl")
    lines = [{**line, **{name: values[e] for name, values in more.items()}} for e, line in enumerate(lines)]
    write_lines(source / "meta/episodes.jsonl", lines)
    refold.rewrite(source, tmp_path / "v3", to="lerobot")
    columns = table(tmp_path / "v3", "meta/episodes/*/*").to_pydict()
    assert (columns["starts"], columns["times"]) == (more["starts"], more["times"])
    refold.rewrite(tmp_path / "v3", tmp_path / "v2", to="lerobot-v2.1")
    assert read_lines(tmp_path / "v2/meta/episodes.jsonl") == lines


def test_a_trim_keeps_the_rotation_and_a_resize_keeps_the_axes(tmp_path):
    source = tmp_path / "source"
    generate(source, 1)
    features = read_json(source / "meta/info.json")["features"]
    edit_info(source, features={**features, FRONT: {"dtype": "video", **CAMERAS[1]}})
    refold.rewrite(source, tmp_path / "cut", recipe({"subsample": {"every": 2}}))
    assert {rotation for _, rotation in footage(tmp_path / "cut")} == {footage(source)[0][1]} != {0}
    with pytest.warns(refold.RefoldWarning, match="tells players to turn it"):
        refold.rewrite(source, tmp_path / "small", recipe({"select": [FRONT]}, {"resize": {"size": [32, 48]}}))
    feature = read_json(tmp_path / "small/meta/info.json")["features"][FRONT]
    assert (feature["shape"], feature["names"]) == ([3, 32, 48], CAMERAS[1]["names"])


@pytest.mark.parametrize(("unit", "mean"), [("m", 1.5), ("mm", 1500), (None, 1500)])
def test_depth_video_keeps_its_unit_and_has_its_statistics_in_it(tmp_path, unit, mean):
    key, source = "observation.depth", tmp_path / "source"
    field = refold.Field(key, "depth", "uint16", (64, 64, 1), unit="mm")
    depth = make_dataset([field], [{key: np.full((3, 64, 64, 1), 1500, np.uint16)}])
    refold.rewrite(depth, source, recipe({"encode": {"keys": key, "format": "hevc"}}), to="lerobot", fps=5)
    features = read_json(source / "meta/info.json")["features"]
    features[key]["info"]["depth_unit"] = unit
    edit_info(source, features=features)
    for name, steps in (("copy", []), ("cut", [{"trim": {"start": 1}}])):
        refold.rewrite(source, tmp_path / name, recipe(*steps))
        assert read_json(tmp_path / name / "meta/info.json")["features"][key] == features[key]
        stats = read_json(tmp_path / name / "meta/stats.json")[key]
        assert np.ravel([stats["mean"], stats["q50"]]) == pytest.approx([mean, mean], rel=2e-3)
