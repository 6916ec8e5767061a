import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refold
from refold import Field
from refold.testing import make_dataset
from tests.formats.rlds import records
from tests.support import assert_same_episodes, recipe, sample_folders, write_rlds

NUMBERS = ["bool", "uint8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64"]
NAMES = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
SHAPES = st.lists(st.integers(1, 3) | st.none(), max_size=3).map(tuple)


@st.composite
def fields(draw):
    keys = draw(st.lists(st.builds(str.__add__, st.sampled_from(["", "episode/"]), NAMES), max_size=5, unique=True))
    made = [Field("reward")]
    for key in keys:
        if draw(st.integers(0, 4)) == 0:
            made.append(Field(key, "text", "string", draw(st.sampled_from([(), (2,), (None,), (None, None)]))))
        else:
            encoding = draw(st.sampled_from([None, "bytes", "zlib"]))
            made.append(Field(key, "array", draw(st.sampled_from(NUMBERS)), draw(SHAPES), encoding))
    return made


@given(fields())
@settings(max_examples=40)
def test_any_schema_comes_back_with_its_values(tmp_path_factory, fields):
    made, folder = make_dataset(fields), tmp_path_factory.mktemp("any")
    refold.rewrite(made, folder, to="rlds", workers=1)
    stored = refold.open(folder)
    assert {k: (f.dtype, f.shape) for k, f in stored.schema.items()} == {f.key: (f.dtype, f.shape) for f in fields}
    assert_same_episodes(stored, made)


def test_extreme_numbers_and_odd_text_are_kept_exactly(tmp_path):
    values = {
        "big": np.array([0, 2**64 - 1], np.uint64),
        "low": np.array([-(2**63), -1]),
        "fine": np.array([1 + 2**-52, np.nan]),
        "text": ["\udcff not UTF-8\0", ""],
    }
    fields = [Field(key, dtype="string" if key == "text" else value.dtype) for key, value in values.items()]
    episode = refold.open(write_rlds(tmp_path, fields, [values]))[0]
    np.testing.assert_equal({key: episode[key] for key in values}, values)
    assert records.examples(tmp_path)[0]["steps/text"] == ("bytes", [b"\xff not UTF-8\0", b""])


@pytest.mark.parametrize("name", sample_folders("features.json", "rlds", "rlds-schemas"))
def test_a_copy_of_each_sample_holds_the_same_lists(samples, tmp_path, name):
    source = samples / "data" / name
    refold.rewrite(refold.open(source), tmp_path)
    if records.shards(source):
        assert [shard.name for shard in records.shards(tmp_path)] == [shard.name for shard in records.shards(source)]
        assert records.packed_examples(tmp_path) == records.packed_examples(source)
    assert_same_episodes(refold.open(tmp_path), refold.open(source))
    features = json.loads((source / "features.json").read_text())
    assert "type" in features or json.loads((tmp_path / "features.json").read_text()) == features


def test_the_kinds_and_cameras_of_the_samples(samples):
    def kinds(name):
        schema = refold.open(next((samples / "data/rlds-schemas").glob(name))).schema
        found = {key.removeprefix("observation/"): field for key, field in schema.items()}
        return {
            key: (f.kind, f.camera and f.camera[12:]) for key, f in found.items() if f.kind not in ("array", "text")
        }

    image = ("image", None)
    assert kinds("taco_play") == {
        "rgb_static": image,
        "rgb_gripper": image,
        "depth_static": ("depth", "rgb_static"),
        "depth_gripper": ("depth", "rgb_gripper"),
    }
    assert kinds("berkeley_autolab_ur5") == {
        "image": image,
        "hand_image": image,
        "image_with_depth": ("depth", "image"),
    }
    assert kinds("fractal*") == {"image": image}
    assert kinds("maniskill*") == {
        "image": image,
        "wrist_image": image,
        "depth": ("depth", "image"),
        "wrist_depth": ("depth", "wrist_image"),
        "main_camera_intrinsic_cv": ("intrinsics", None),
        "wrist_camera_intrinsic_cv": ("intrinsics", "wrist_image"),
    }


def test_a_changed_image_keeps_the_format_of_its_bytes_where_the_schema_names_none(tmp_path):
    source = write_rlds(tmp_path / "in", [Field("image", "image", "uint8", (24, 32, 3), "jpeg")])
    (source / "refold.json").unlink()
    text = (source / "features.json").read_text()
    (source / "features.json").write_text(text.replace('"encodingFormat": "jpeg"', '"useColormap": false'))
    refold.rewrite(source, tmp_path / "out", recipe({"resize": {"size": 8}}))
    assert records.examples(tmp_path / "out")[0]["steps/image"][1][0].startswith(b"\xff\xd8")


def test_untouched_fields_are_copied_without_being_decoded(tmp_path):
    source = write_rlds(tmp_path / "in")
    junk = {"steps/observation/image": ("bytes", [b"no image"] * 5), "undeclared": ("int", [7])}
    records.edit_example(records.shards(source)[0], 0, lambda lists: lists.update(junk))
    refold.rewrite(source, tmp_path / "out", recipe({"cast": {"keys": "reward", "dtype": "float64"}}))
    assert junk.items() <= records.examples(tmp_path / "out")[0].items()


def test_empty_padding_images_pass_through_every_step(tmp_path):
    source = write_rlds(tmp_path / "in")
    key = "steps/observation/image"
    records.edit_example(records.shards(source)[0], 0, lambda lists: lists[key][1].__setitem__(1, b""))
    refold.rewrite(source, tmp_path / "out", recipe({"resize": {"size": 8}}, "flip_channels", "encode"))
    assert [bool(blob) for blob in records.examples(tmp_path / "out")[0][key][1]] == [True, False, True, True, True]
    assert refold.open(tmp_path / "out")[0]["observation/image"][1] is None


def test_a_feature_that_we_cannot_decode_is_still_copied(tmp_path):
    source = write_rlds(tmp_path / "in")
    custom = {"pythonClassName": "never.imported.Custom", "jsonFeature": {"json": "{}"}}
    records.edit_json(source / "features.json", lambda tree: tree["featuresDict"]["features"].update(own=custom))
    records.edit_example(records.shards(source)[0], 0, lambda lists: lists.update({"own/part": ("int", [1, 2])}))
    refold.rewrite(source, tmp_path / "out", recipe({"rename": {"episode/own": "episode/mine"}}))
    assert records.examples(tmp_path / "out")[0]["mine/part"] == ("int", [1, 2])
    with pytest.raises(refold.UsageError, match="cannot decode"):
        refold.open(source)[0]["episode/own"]


@pytest.mark.parametrize("as_text", [False, True])
def test_the_legacy_form_that_wraps_a_modern_body(tmp_path, as_text):
    source = write_rlds(tmp_path / "in")
    expected = list(refold.open(source))
    tree = json.loads((source / "features.json").read_text())
    content = json.dumps(tree["featuresDict"]) if as_text else tree["featuresDict"]
    legacy = {"type": tree["pythonClassName"], "content": content, "proto_cls": "tensorflow_datasets.FeaturesDict"}
    (source / "features.json").write_text(json.dumps(legacy), encoding="utf-8-sig")
    assert_same_episodes(refold.open(source), expected)


def test_snake_case_plain_numbers_inline_features_and_a_custom_template(tmp_path):
    source = write_rlds(tmp_path / "in")
    expected = list(refold.open(source))
    (source / "parts").mkdir()
    records.shards(source)[0].rename(source / "parts/train.00000.00001")
    split = {"name": "train", "shard_lengths": [3], "filepath_template": "parts/{SPLIT}.{SHARD_INDEX}.{NUM_SHARDS}"}
    features = json.loads((source / "features.json").read_text())
    info = {"name": "x", "version": "1.0.0", "splits": [split], "features": features, "isBlocked": ""}
    (source / "dataset_info.json").write_text(json.dumps(info))
    (source / "features.json").unlink()
    refold.rewrite(source, tmp_path / "out")
    assert_same_episodes(refold.open(tmp_path / "out"), expected)
    assert json.loads((tmp_path / "out/dataset_info.json").read_text()).keys() == {
        "name",
        "version",
        "splits",
        "fileFormat",
    }


def test_a_name_folder_leads_to_the_highest_version_of_the_default_config(tmp_path):
    first = write_rlds(tmp_path / "name/a/1.9.0")
    for folder in ("a/1.10.0", "b/2.0.0"):
        shutil.copytree(first, tmp_path / "name" / folder)
    with pytest.raises(refold.UsageError, match="holds a, b, and names no default"):
        refold.open(tmp_path / "name")
    (tmp_path / "name/.config").mkdir()
    (tmp_path / "name/.config/metadata.json").write_text('{"default_config_name": "a"}')
    assert refold.open(tmp_path / "name").reader.folder.name == "1.10.0"


def test_side_files_come_along_except_statistics_that_a_step_made_stale(tmp_path):
    source = write_rlds(tmp_path / "in")
    for name in ("metadata.json", "LICENSE", "dataset_statistics_ab12.json"):
        (source / name).write_text("{}")
    refold.rewrite(source, tmp_path / "copy")
    with pytest.warns(refold.RefoldWarning, match="dataset_statistics_ab12.json is left out"):
        refold.rewrite(source, tmp_path / "changed", recipe({"filter": {"episodes": [0]}}))
    assert (tmp_path / "copy/dataset_statistics_ab12.json").exists()
    assert [(tmp_path / "changed" / n).exists() for n in ("LICENSE", "dataset_statistics_ab12.json")] == [True, False]


def test_class_names_follow_a_renamed_label(samples, tmp_path):
    source = refold.open(samples / "data/rlds-schemas/kitchen_sink")
    refold.rewrite(source, tmp_path, recipe({"rename": {"phase": "task/stage"}}))
    assert tuple((tmp_path / "steps-task-stage.labels.txt").read_text().split()) == source.schema["phase"].names
    assert not (tmp_path / "steps-phase.labels.txt").exists()


def test_a_chosen_format_holds_for_every_image_whatever_the_schema_said(tmp_path):
    source = write_rlds(tmp_path / "in", [Field("image", "image", "uint8", (24, 32, 3), "jpeg")])
    (source / "features.json").write_text((source / "features.json").read_text().replace('"jpeg"', '"png"'))
    refold.rewrite(source, tmp_path / "out", recipe({"encode": {"format": "png"}}))
    assert all(blob.startswith(b"\x89PNG") for blob in records.examples(tmp_path / "out")[0]["steps/image"][1])
