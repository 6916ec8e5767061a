"""Every kind of output is opened by the real lerobot, in its own environment and with no network."""

import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest

import refold
from scripts.environments import lerobot_python, run_offline
from tests.conformance import tfds
from tests.numbered import FRONT, WRIST, number_in, write_numbered
from tests.support import psnr, recipe, run_steps

NEW, OLD = "0.7.1", "0.3.3"
FORMATS = {NEW: "lerobot", OLD: "lerobot-v2.1"}
# lerobot 0.3's other back end is torchvision's video reader, which torchvision has since removed.
READERS = [(NEW, "torchcodec"), (NEW, "pyav"), (OLD, "torchcodec")]
OFFSETS = [-2, 0, 1]
SAMPLES = {
    NEW: ["g1_av1_v30", "g1_two_files_v30", "synth_image_v30", "synth_image_depth_v30", "synth_multicam_depth_v30"],
    OLD: ["g1_av1_v21", "synth_image_v21"],
}
LENGTHS = np.random.default_rng(0).integers(2, 9, 50).tolist()
ODD = {"filter": {"episodes": list(range(1, 50, 2))}}
CUT = [{"trim": {"start": 1}}, {"subsample": {"every": 2}}]
# By name: the source, the steps, and the options of the rewrite.
OUTPUTS = {
    "copied": ("lerobot/g1_two_files_v30", [{"filter": {"episodes": [0, 2]}}], {}),
    "resized": ("lerobot/g1_av1_v21", [{"trim": {"stop": 100}}, {"resize": {"size": [96, 128]}}], {}),
    "gr00t": ("lerobot/gr00t_sim_v20", [{"filter": {"episodes": [1, 4]}}], {}),
    "droid": ("lerobot/droid_irregular_v30", [{"trim": {"stop": 20}}], {}),
    "images": ("lerobot/synth_image_v21", [{"set_task": {"replace": {"pick up the can": "lift it"}}}], {}),
    "tiff depth": ("lerobot/synth_image_depth_v30", [{"resize": {"size": 48}}], {}),
    "depth video": ("lerobot/synth_multicam_depth_v30", [], {}),
    "depth video cut": ("lerobot/synth_multicam_depth_v30", [{"trim": {"start": 1}}], {}),
    "hevc": ("lerobot/synth_image_v30", [{"encode": {"format": "hevc", "keyframe_interval": 8, "crf": 18}}], {}),
    "bridge": ("rlds/bridge_dataset", [{"filter": {"episodes": ["0..3"]}}], {"fps": 30000 / 1001}),
    "bridge images": ("rlds/bridge_dataset", [{"filter": {"episodes": ["0..3"]}}], {"fps": 5, "images": True}),
    "odd size": ("rlds-schemas/bc_z", [], {"fps": 10}),
    "float depth": ("rlds-schemas/taco_play", [], {"fps": 15, "images": True}),
    "every feature": ("rlds-schemas/kitchen_sink", [], {"fps": 5, "images": True, "allow_loss": True}),
    "no task": ("rlds-schemas/rlu_atari", [], {"fps": 15}),
}
NUMBERED = {
    "filtered": (["av1"], [ODD]),
    "b-frames": (["long"], [ODD]),
    "mixed": (["unaligned"], []),
    "merged and cut": (["av1", "long"], [ODD, *CUT]),
    "long groups": (["av1"], [{"encode": {"format": "h264", "keyframe_interval": 250}}]),
}


def ask(release, requests):
    """Each request names a function of lerobot_side.py as `call`, beside its arguments."""
    python, variables = lerobot_python(release)
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "requests.json"), Path(scratch, "answers.pickle")
        asked.write_text(json.dumps(requests, default=str))
        script = Path(__file__).with_name("lerobot_side.py")
        run_offline(python, script, asked, answered, env={**variables, "HF_HOME": scratch})
        return pickle.loads(answered.read_bytes())


def datasets_in(folder):
    return sorted(info.parents[1] for info in folder.rglob("meta/info.json"))


@pytest.fixture(scope="module")
def outputs(samples, tmp_path_factory):
    root, cameras = tmp_path_factory.mktemp("outputs"), {FRONT: [], WRIST: [7, 30]}
    write_numbered(root / "av1", LENGTHS, "av1", rollovers=cameras)
    write_numbered(root / "long", LENGTHS, "long", rollovers=cameras, first=1000)
    write_numbered(root / "unaligned", [50, 20, 30, 50], "long", aligned=False)
    for release, to in FORMATS.items():
        for name, (source, steps, options) in OUTPUTS.items():
            refold.rewrite(samples / "data" / source, root / release / name, recipe(*steps), to=to, **options)
        for name, (sources, steps) in NUMBERED.items():
            refold.rewrite([root / source for source in sources], root / release / name, recipe(*steps), to=to)
    return root


@pytest.fixture(scope="module", params=READERS, ids="-".join)
def reader(request):
    return request.param


@pytest.fixture(scope="module")
def answers(reader, samples, outputs):
    release, backend = reader
    folders = [*datasets_in(outputs / release), *(samples / "data/lerobot" / name for name in SAMPLES[release])]
    most = [200 if folder.name in NUMBERED else 12 for folder in folders]
    common = {"call": "read", "backend": backend, "offsets": OFFSETS}
    requests = [{**common, "folder": folder, "most": count} for folder, count in zip(folders, most, strict=True)]
    return dict(zip(folders, ask(release, requests), strict=True))


def assert_same_value(ours, theirs, field):
    if field.dtype == "string":
        assert ours == theirs
    elif ours is None:
        assert field.is_picture and not theirs.any()
    elif field.kind == "depth":  # lerobot 0.3 loads 16 bits as signed, and 0.7 as floats.
        np.testing.assert_array_equal(ours.astype(theirs.dtype), theirs, field.key)
    elif field.encoding == "jpeg":  # refold decodes JPEG as TensorFlow does, and lerobot as Pillow does.
        assert psnr(ours, theirs + 1e-9) > 38
    elif field.is_picture and any(
        side % 2 for side in field.size
    ):  # Each back end widens the last colours its own way.
        assert psnr(ours, theirs + 1e-9) > 35
    else:  # lerobot loads every float as float32.
        np.testing.assert_array_equal(ours.astype(np.float32) if "float" in field.dtype else ours, theirs, field.key)


def assert_lerobot_reads(answer, folder):
    """lerobot finds exactly what refold does: keys, numbers, tasks, frames, and windows with their padding."""
    assert "error" not in answer, answer["error"]
    dataset = refold.open(folder)
    places = [(episode, t) for episode in dataset for t in range(len(episode))]
    assert (answer["length"], answer["fps"]) == (len(places), dataset.schema.fps)
    for index, item in answer["items"].items():
        episode, t = places[index]
        frame = {key: value for key, value in episode.frame(t).items() if not dataset.schema[key].per_episode}
        assert frame.keys() == item.keys()
        for key, value in frame.items():
            assert_same_value(value, item[key], dataset.schema[key])
    for index, item in answer["windows"].items():
        episode, t = places[index]
        wanted = t + np.array(OFFSETS)
        frames = [episode.frame(int(position)) for position in wanted.clip(0, len(episode) - 1)]
        for key in answer["keys"]:
            assert_same_value(np.stack([frame[key] for frame in frames]), item[key], dataset.schema[key])
            assert item[f"{key}_is_pad"].tolist() == ((wanted < 0) | (wanted >= len(episode))).tolist()


def test_the_samples_give_the_same_numbers_and_frames(reader, answers, samples):
    for name in SAMPLES[reader[0]]:
        assert_lerobot_reads(answers[samples / "data/lerobot" / name], samples / "data/lerobot" / name)


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_opens_and_holds_its_source(reader, answers, outputs, samples, name):
    source, steps, _ = OUTPUTS[name]
    expected = [episode for episode in run_steps(refold.open(samples / "data" / source), *steps) if len(episode)]
    for folder in datasets_in(outputs / reader[0] / name):
        answer, schema = answers[folder], refold.open(folder).schema
        assert_lerobot_reads(answer, folder)
        assert reader[0] == OLD or all("q99" in answer["stats"][key] for key in answer["keys"])
        (split,) = refold.open(folder).splits
        places = [(episode, t) for episode in expected if episode.place["split"] == split for t in range(len(episode))]
        assert len(places) == answer["length"]
        for index, item in answer["items"].items():
            frame = places[index][0].frame(places[index][1])
            for key, value in item.items():
                old_key, field = schema[key].native.get("converted", {"key": key})["key"], schema[key]
                if old_key not in frame or key.endswith("index") or key == "timestamp" or "annotation" in key:
                    continue
                if field.kind == "image" and field.encoding in ("av1", "h264", "hevc"):
                    assert psnr(frame[old_key], value + 1e-9) > 24, key
                else:
                    was = frame[old_key] if isinstance(value, str) else np.reshape(frame[old_key], field.shape)
                    assert_same_value(was, value, field)


@pytest.mark.parametrize("name", NUMBERED)
def test_lerobot_finds_the_frame_of_each_row(reader, answers, outputs, name):
    answer = answers[outputs / reader[0] / name]
    assert_lerobot_reads(answer, outputs / reader[0] / name)
    assert len(answer["items"]) >= min(answer["length"], 200)
    for item in answer["items"].values():
        assert {number_in(item[key]) for key in (FRONT, WRIST) if key in item} == {int(item["number"])}


@pytest.mark.parametrize("release", [tfds.NEW, tfds.OLD])
def test_tfds_reads_what_comes_from_lerobot(release, outputs, samples, tmp_path):
    sources = [samples / "data/lerobot" / name for name in ("synth_image_depth_v30", "synth_multicam_depth_v30")]
    sources += [outputs / NEW / name for name in ("bridge", "bridge images", "float depth", "droid")]
    for source in sources:
        refold.rewrite(source, tmp_path / source.name.replace(" ", "_"), to="rlds")
    refold.rewrite(samples / "data/lerobot/gr00t_sim_v20", tmp_path / "gr00t", recipe({"trim": {"stop": 3}}), to="rlds")
    for folder, answer in tfds.read_all(release, sorted(tmp_path.iterdir())).items():
        tfds.assert_reads_as(answer, refold.open(folder))
