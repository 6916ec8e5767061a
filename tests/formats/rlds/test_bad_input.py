import json
import struct
import zlib

import pytest

import refold
from refold import Field
from tests.formats.rlds import records
from tests.support import write_rlds

RESIZE = ("-t", "resize: {size: 8}")


@pytest.fixture
def source(tmp_path):
    episodes = refold.testing.make_dataset(
        [
            Field("observation/image", "image", "uint8", (24, 32, 3), "jpeg"),
            Field("action", shape=(2,), encoding="zlib"),
            Field("reward"),
        ]
    )
    refold.rewrite(episodes, tmp_path / "in", to="rlds")
    return tmp_path / "in"


def shard_of(source):
    return records.shards(source)[0]


def truncate(source):
    shard_of(source).write_bytes(shard_of(source).read_bytes()[:-9])


def flip_a_bit(source):
    data = bytearray(shard_of(source).read_bytes())
    data[-40] ^= 1
    shard_of(source).write_bytes(data)


def edit(key, change):
    def damage(source):
        records.edit_example(shard_of(source), 2, lambda lists: lists.update({key: change(*lists[key])}))

    return damage


def third_blob(change):
    return lambda kind, blobs: (kind, [*blobs[:2], change(blobs[2]), *blobs[3:]])


def claim_size(height, width):
    def change(jpeg):
        start = jpeg.index(b"\xff\xc0") + 5
        return jpeg[:start] + struct.pack(">HH", height, width) + jpeg[start + 4 :]

    return change


IMAGE = "steps/observation/image"
ONE_BAD_EPISODE = {
    "the shard is truncated: it holds 2 whole episodes of 3": truncate,
    "checksum is wrong": flip_a_bit,
    "'observation/image', frame 2: the JPEG image is corrupt": edit(IMAGE, third_blob(lambda b: b[: len(b) - 99])),
    "frame 2: the image is corrupt": edit(IMAGE, third_blob(lambda _: b"garbage")),
    "the image is 8x32, but the schema says": edit(IMAGE, third_blob(claim_size(8, 32))),
    "past the limit of 100 megapixels": edit(IMAGE, third_blob(claim_size(60000, 60000))),
    "inflates past": edit("steps/action", third_blob(lambda _: zlib.compress(bytes(10**7)))),
    "field 'reward': it has 3 frames where other fields have 4": edit("steps/reward", lambda k, v: (k, v[1:])),
    "stored as a int64 list": edit("steps/reward", lambda _, values: ("int", [0] * len(values))),
    "the record lacks this field": lambda s: records.edit_example(shard_of(s), 2, lambda r: r.pop("steps/reward")),
}


@pytest.mark.parametrize("cause", ONE_BAD_EPISODE)
def test_a_bad_episode_is_named_and_can_be_skipped(cli, source, tmp_path, cause):
    ONE_BAD_EPISODE[cause](source)
    command = ["run", source, tmp_path / "out", *RESIZE, "-t", "cast: {keys: action, dtype: float64}"]
    failed = cli(*command)
    assert failed.status == 1 and failed.err.count("\n") == 1
    assert all(part in failed.err for part in (shard_of(source).name, "episode 2", cause, "--skip-bad")), failed.err
    assert not (tmp_path / "out").exists()
    skipped = cli(*command, "--skip-bad")
    assert skipped.status == 0 and "1 skipped" in skipped.out and cause in skipped.out
    assert len(refold.open(tmp_path / "out")) == 2
    assert cause in json.loads((tmp_path / "out/refold.json").read_text())["summary"]["skipped"][0]


def info(change):
    return lambda source: records.edit_json(source / "dataset_info.json", change)


def nest(depth):
    def damage(source):
        tree = json.loads((source / "features.json").read_text())
        wrapper = '{"pythonClassName": "x", "featuresDict": {"features": {"a": '
        (source / "features.json").write_text(wrapper * depth + json.dumps(tree) + "}}}" * depth)

    return damage


def replace_text(name, old, new):
    return lambda source: (source / name).write_text((source / name).read_text().replace(old, new))


def huge_record(source):
    length = struct.pack("<Q", 3 << 30)
    shard_of(source).write_bytes(length + records.checksum(length))


BAD_DATASETS = [
    ("missing from the dataset: made_up-train.tfrecord-00000-of-00001", lambda source: shard_of(source).unlink()),
    ("goes on past the 2 episodes", info(lambda data: data["splits"][0].update(shardLengths=["2"]))),
    ("holds 3 whole episodes of 4", info(lambda data: data["splits"][0].update(shardLengths=["4"]))),
    ("leaves the dataset's folder", info(lambda data: data["splits"][0].update(filepathTemplate="../{SPLIT}"))),
    ("leaves the dataset's folder", info(lambda data: data.update(name="/tmp/x"))),
    ("'name' is missing", info(lambda data: data.pop("name"))),
    ("lists no splits", info(lambda data: data.pop("splits"))),
    ("its shards are 'riegeli'", info(lambda data: data.update(fileFormat="riegeli"))),
    ("not valid JSON", lambda source: (source / "dataset_info.json").write_text("{")),
    ("not what TFDS writes", lambda source: (source / "features.json").write_text("[]")),
    ("features.json: the file is missing", lambda source: (source / "features.json").unlink()),
    ("is not RLDS", replace_text("features.json", '"steps"', '"other"')),
    ("limit of 32 levels", nest(40)),
    ("limit of 32 levels", nest(100_000)),
    ("limit of 100 megapixels", replace_text("features.json", '"24"', '"24000000"')),
    ("limit of 2 GiB", huge_record),
    ("Git LFS pointer", lambda source: shard_of(source).write_text("version https://git-lfs")),
    ("needs a newer refold", replace_text("refold.json", '"version": 1', '"version": 99')),
]


@pytest.mark.parametrize(("cause", "damage"), BAD_DATASETS)
def test_a_bad_dataset_gets_one_message(cli, source, tmp_path, cause, damage):
    damage(source)
    result = cli("run", source, tmp_path / "out", *RESIZE)
    assert result.status == 1 and cause in result.err, result.err
    assert not (tmp_path / "out").exists()


def test_a_missing_shard_does_not_stop_the_other_splits(cli, tmp_path):
    episodes = [{"reward": [1.0]}]
    source = write_rlds(tmp_path / "in", [Field("reward")], {"train": episodes, "val": episodes})
    records.shards(source)[1].unlink()
    assert cli("inspect", source).status == 1
    assert cli("run", source, tmp_path / "train", "--split", "train").status == 0
    result = cli("run", source, tmp_path / "rest", "--skip-bad")
    assert "split 'val', episode 0: the shard is missing" in result.out and "no such split" in result.err
