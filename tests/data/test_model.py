import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold import Field, Schema, UsageError
from refold.data.kinds import attach_cameras, infer_kind
from refold.data.splits import Span, parse_splits
from tests.support import write_rlds

SHARDS = {"train": [4, 0, 6], "val": [3]}


@pytest.mark.parametrize(
    ("expression", "spans"),
    [
        ("all", [("train", 0, 10), ("val", 0, 3)]),
        ("train[-3:] + val", [("train", 7, 10), ("val", 0, 3)]),
        ("train[25%:35%]", [("train", 2, 4)]),  # Halves go to the even neighbour.
        ("train[2shard]", [("train", 4, 10)]),
        ("train[:1shard]+train[:1]", [("train", 0, 4), ("train", 0, 1)]),
    ],
)
def test_split_expressions(expression, spans):
    assert parse_splits(expression, SHARDS) == spans


@pytest.mark.parametrize(
    "bad", ["", "train[", "train[3]", "train[:11]", "train[95%:]", "train[1:2:3]", "train[3shard]"]
)
def test_a_bad_or_empty_split_is_an_error(bad):
    with pytest.raises(UsageError):
        parse_splits(bad, SHARDS)


@given(st.integers(-10, 10), st.integers(-10, 10))
def test_a_slice_of_episodes_is_pythons(start, stop):
    if picked := range(10)[start:stop]:
        assert parse_splits(f"train[{start}:{stop}]", SHARDS) == [Span("train", picked.start, picked.stop)]


@pytest.mark.parametrize(
    ("key", "dtype", "shape", "as_image", "kind"),
    [
        ("observation/top", "uint8", (48, 64, 3), True, "image"),
        ("observation/image_with_depth", "float32", (48, 64, 1), True, "depth"),
        ("observation/depth/front", "uint8", (48, 64, 1), True, "depth"),
        ("observation/depth_camera/rgb", "uint8", (48, 64, 3), True, "image"),
        ("observation/range", "uint16", (48, 64, 1), True, "depth"),
        ("observation/segmentation", "uint8", (48, 64, 1), True, "mask"),
        ("observation/depth_image", "float32", (128, 128, 1), False, "depth"),
        ("observation/optical_flow", "float32", (128, 128, 2), False, "array"),
        ("observation/partial_pointcloud", "float32", (512, 3), False, "array"),
        ("observation/depth_intrinsics", "float32", (3, 3), False, "intrinsics"),
        ("observation/depth_extrinsics", "float32", (4, 4), False, "array"),
        ("observation/K", "float64", (3, 4), False, "intrinsics"),
        ("observation/workspace_bounds", "float32", (3, 3), False, "array"),
    ],
)
def test_kinds(key, dtype, shape, as_image, kind):
    assert infer_kind(key, dtype, shape, stored_as_image=as_image) == kind


@pytest.mark.parametrize(
    ("cameras", "key", "camera"),
    [
        (["image", "wrist_image"], "wrist_depth", "wrist_image"),
        (["image", "wrist_image"], "depth", "image"),
        (["image_1", "image_2"], "depth_2", "image_2"),
        (["left/rgb", "right/rgb"], "right/depth", "right/rgb"),
        (["front", "episode/goal"], "kinect_depth", "front"),
        (["left", "right"], "depth", None),
    ],
)
def test_a_field_attaches_by_its_stem_or_to_the_only_camera(cameras, key, camera):
    schema = Schema(
        [*(Field(name, "image", "uint8", (4, 4, 3)) for name in cameras), Field(key, "depth", shape=(4, 4))]
    )
    assert attach_cameras(schema)[key].camera == camera


def test_random_access_and_the_episodes_surface(tmp_path):
    fields = [Field("x", dtype="int64"), Field("words", "text", "string"), Field("episode/id", dtype="int64")]
    episodes = [{"x": [i, i + 1], "words": ["a", "b"], "episode/id": i} for i in range(5)]
    folder = write_rlds(tmp_path, fields, {"train": episodes[:3], "val": episodes[3:]})
    dataset = refold.open(folder)
    assert dataset.splits == {"train": 3, "val": 2}
    assert [dataset[i]["episode/id"] for i in (4, 0, -2, np.int64(2))] == [4, 0, 3, 2]
    assert [episode["episode/id"] for episode in refold.open(folder, "val+train[1:2]")] == [3, 4, 1]
    episode = dataset[1]
    assert episode.frame(-1) == {"x": 2, "words": "b", "episode/id": 1} and episode["words"] == ["a", "b"]
    episode["x"][0] = 99
    assert episode["x"].tolist() == [1, 2]
    for beyond in (lambda: dataset[5], lambda: dataset[-6], lambda: episode.frame(2)):
        with pytest.raises(IndexError):
            beyond()
    with pytest.raises(KeyError, match="Did you mean 'words'"):
        episode["word"]
