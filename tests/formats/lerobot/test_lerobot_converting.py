import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import refold
from refold import Field
from refold.testing import make_dataset
from tests.numbered import FRONT, assert_holds, number_in, read_json, runs, write_numbered
from tests.support import assert_same_episodes, psnr, recipe, sample_folders, write_rlds


def shout(text):
    return text.upper()


def image_bytes(dataset, key):
    return [bytes(cell.data) for episode in dataset for cell in episode.read([key], np.arange(len(episode)))[key]]


@pytest.mark.parametrize("name", sample_folders("features.json", "rlds", "rlds-schemas"))
@pytest.mark.slow
def test_rlds_comes_back_as_it_was_or_is_refused_with_what_would_be_lost(samples, tmp_path, cli, name):
    source, flags = refold.open(samples / "data" / name), ["--to", "lerobot", "--fps", "5", "--images"]
    result = cli("run", samples / "data" / name, tmp_path / "there", *flags)
    ragged = [key for key, field in source.schema.items() if field.is_ragged and not field.per_episode]
    if ragged:
        assert result.status == 2 and re.findall(r"  - (\S+)", result.err) == ragged
        result = cli("run", samples / "data" / name, tmp_path / "there", *flags, "--allow-loss")
        assert "LeRobot has no episode without frames" in result.err
    assert result.status == 0, result.err
    refold.rewrite(tmp_path / "there", tmp_path / "back", to="rlds")
    back, kept = refold.open(tmp_path / "back"), [episode for episode in source if len(episode)]
    assert back.schema == source.schema.without(ragged)
    assert [episode.place["split"] for episode in back] == [episode.place["split"] for episode in kept]
    assert ragged or back.reader.native == source.reader.native
    images = [
        key for key, field in back.schema.items() if field.encoding in ("jpeg", "png") and field.dtype != "float32"
    ]
    assert_same_episodes(list(back), kept, [key for key in back.schema if key not in images])
    for key in images:
        assert image_bytes(back, key) == image_bytes(kept, key), key


def test_the_names_are_those_that_trainers_expect(samples, tmp_path, cli):
    source = samples / "data/rlds-schemas/taco_play"
    result = cli("run", source, tmp_path / "out", "--to", "lerobot", "--fps", "15")
    assert result.status == 0 and "will be stored as video, which is lossy" in result.err
    features = read_json(tmp_path / "out/test/meta/info.json")["features"]
    assert features["observation.images.rgb_static"]["info"]["video.codec"] == "av1"
    assert {"observation.robot_obs", "observation.images.depth_static", "action.actions"} <= features.keys()
    converted, original = refold.open(tmp_path / "out"), refold.open(source)
    assert converted.splits == original.splits and converted.schema.fps == 15
    assert converted[2]["task"] == original[2]["observation/natural_language_instruction"]
    # A split's folder is a dataset of its own, and knows its way back.
    refold.rewrite(shutil.move(tmp_path / "out/test", tmp_path / "alone"), tmp_path / "back", to="rlds")
    assert refold.open(tmp_path / "back").schema == original.schema
    step = re.search(r"-t '(concat: .*)'", result.err)[1]
    result = cli("run", source, tmp_path / "joined", "--to", "lerobot", "--fps", "15", "--images", "-t", step)
    assert "the action is a dict" not in result.err and "action" in refold.open(tmp_path / "joined").schema


def test_one_action_under_another_key_is_not_called_a_dict(tmp_path, recwarn):
    source = make_dataset([refold.Field("cmd", shape=(2,), role="action")])
    refold.rewrite(source, tmp_path / "out", to="lerobot", fps=10)
    assert not [each for each in recwarn if "is a dict" in str(each.message)]


def test_the_frame_rate_is_never_guessed(tmp_path, cli):
    source = write_rlds(tmp_path / "in")
    result = cli("run", source, tmp_path / "out", "--to", "lerobot")
    assert result.status == 2 and "--fps" in result.err
    refold.rewrite(source, tmp_path / "out", recipe({"subsample": {"every": 2}}), to="lerobot", fps=30, images=True)
    assert refold.open(tmp_path / "out").schema.fps == 15


@pytest.mark.parametrize("to", ["lerobot", "lerobot-v2.1"])
def test_odd_values_survive_the_journey_and_a_rewrite_on_the_way(tmp_path, to):
    picture = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    values = {
        Field("timestamp", dtype="float64"): [1e9 + 0.1, 1e9 + 0.2],
        Field("one", shape=(1,)): [[np.nan], [np.inf]],
        Field("big", dtype="uint64", shape=(2, 2)): np.full((2, 2, 2), 2**64 - 1, np.uint64),
        Field("name", "text", "string"): ["caf\udce9", "é"],
        Field("padding", "image", "uint8", (4, 4, 3), "png"): [None, picture],
        Field("episode/length", dtype="float16"): np.float16(0.1),
        Field("episode/id", "text", "string"): "\udcff\x00",
        Field("episode/path", shape=(None, 2)): np.zeros((0, 2), np.float32),
        Field("episode/goal", "image", "uint8", (4, 4, 3), "png"): picture,
    }
    source = refold.open(write_rlds(tmp_path / "in", list(values), [{f.key: value for f, value in values.items()}] * 2))
    refold.rewrite(source, tmp_path / "there", to=to, fps=5, images=True)
    refold.rewrite(tmp_path / "there", tmp_path / "fewer", recipe({"filter": {"episodes": [1]}}))
    refold.rewrite(tmp_path / "fewer", tmp_path / "back", to="rlds")
    assert refold.open(tmp_path / "back").schema == source.schema
    assert_same_episodes(list(refold.open(tmp_path / "back")), [source[1]])
    refold.rewrite(tmp_path / "there", tmp_path / "told", recipe({"set_task": {"text": "go"}}), to="rlds")
    assert refold.open(tmp_path / "told")[0]["language_instruction"] == ["go", "go"]
    with pytest.raises(refold.DataError, match=r"frame 0: there is no picture.*--images"):
        refold.rewrite(source, tmp_path / "video", recipe({"resize": {"keys": "padding", "size": 64}}), to=to, fps=5)


def test_lerobot_becomes_rlds_and_itself_again(tmp_path):
    source = refold.open(write_numbered(tmp_path / "in", [3, 4]))
    refold.rewrite(source, tmp_path / "rlds", to="rlds")
    there = refold.open(tmp_path / "rlds")
    episode = there[1]
    assert there.schema["observation/front"].encoding == "jpeg"
    assert [number_in(picture) for picture in episode["observation/front"]] == [3, 4, 5, 6]
    assert psnr(episode["observation/front"], source[1][FRONT]) > 40
    assert episode["language_instruction"] == ["task 1"] * 4
    assert [np.flatnonzero(episode[f"is_{flag}"]).tolist() for flag in ("first", "last", "terminal")] == [[0], [3], [3]]
    refold.rewrite(there, tmp_path / "back", to="lerobot")
    assert_holds(tmp_path / "back", runs([3, 4]))
    before, after = (read_json(tmp_path / name / "meta/info.json")["features"] for name in ("in", "back"))
    assert {key: {name: own[name] for name in ("dtype", "shape", "names")} for key, own in after.items()} == before


def test_float64_stays_exact_in_rlds(samples, tmp_path):
    source = samples / "data/lerobot/synth_image_depth_v30"
    refold.rewrite(source, tmp_path / "out", to="rlds")
    stored = pq.read_table(source / "data/chunk-000/file-000.parquet")["observation.state"].to_pylist()
    assert [row for episode in refold.open(tmp_path / "out") for row in episode["observation/state"].tolist()] == stored


def test_an_instruction_of_bytes_becomes_the_task(tmp_path):
    codes = np.frombuffer("schiebe den Würfel".encode().ljust(32, b"\0"), np.uint8).astype(np.int32)
    source = make_dataset(
        [Field("observation/instruction", dtype="int32", shape=(32,))], [{"observation/instruction": [codes]}]
    )
    refold.rewrite(source, tmp_path / "out", to="lerobot", fps=5)
    assert refold.open(tmp_path / "out")[0]["task"] == ["schiebe den Würfel"]


def test_roles_and_units_survive_a_conversion_and_the_way_back(tmp_path):
    fields = [
        Field("observation/wish", "text", "string", role="instruction"),
        Field("observation/range", "depth", "uint16", (8, 8), "png", unit="mm"),
        Field("command", shape=(2,), role="action"),
    ]
    refold.rewrite(make_dataset(fields), tmp_path / "first", to="rlds")
    refold.rewrite(tmp_path / "first", tmp_path / "there", to="lerobot", fps=5)
    refold.rewrite(tmp_path / "there", tmp_path / "back", to="rlds")
    assert [field.key for field in refold.open(tmp_path / "there").schema.with_role("instruction")] == ["task"]
    for name in ("first", "back"):
        schema = refold.open(tmp_path / name).schema
        found = {key: (field.kind, field.role, field.unit) for key, field in schema.items()}
        assert found == {field.key: (field.kind, field.role, field.unit) for field in fields}


@pytest.mark.parametrize("in_passing", [True, False])
def test_a_task_that_a_conversion_added_goes_back_only_once_it_is_edited(tmp_path, in_passing):
    refold.register("shout")(shout)
    source = make_dataset([Field("observation/prompt", "text", "string")], [{"observation/prompt": ["go"] * 4}])
    refold.rewrite(source, tmp_path / "first", to="rlds")
    there = tmp_path / "there"
    refold.rewrite(tmp_path / "first", there, to="lerobot", fps=10)
    refold.rewrite(there, tmp_path / "thinned", recipe({"subsample": {"every": 2}}), to="rlds")
    assert list(refold.open(tmp_path / "thinned").schema) == ["observation/prompt"]
    edit = recipe({"map": {"keys": ["task"], "function": "shout"}})
    if not in_passing:
        refold.rewrite(there, tmp_path / "edited", edit)
        there, edit = tmp_path / "edited", None
    refold.rewrite(there, tmp_path / "back", edit, to="rlds")
    back = refold.open(tmp_path / "back")[0]
    assert (back["language_instruction"], back["observation/prompt"]) == (["GO"] * 4, ["go"] * 4)


def test_a_frozen_conversion_still_goes_back(tmp_path):
    refold.rewrite(Path(__file__).parents[2] / "frozen/converted-1", tmp_path / "back", to="rlds")
    back = refold.open(tmp_path / "back")
    assert back.splits == {"train": 1, "val": 1}
    assert {key: field.shape for key, field in back.schema.items()} == {"observation/grip": (1,), "episode/success": ()}
    assert back[1]["observation/grip"].tolist() == [[3.0]]
