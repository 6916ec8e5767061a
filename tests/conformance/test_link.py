"""The real lerobot reads links and trains on them, and its checkpoint runs through refold."""

import json
import pickle
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import refold
from scripts.environments import OFFLINE, ROOT, run_offline, trainer_python
from tests.linking.test_link import poses
from tests.manual import blocks_of, run_examples
from tests.numbered import FRONT, write_numbered
from tests.own_data import write_session
from tests.recorded import write_aloha

PLUGIN = ROOT / "examples/lab_format.py"
SMALL_ACT = (
    "--policy.device=cpu --policy.pretrained_backbone_weights=null --policy.dim_model=32 --policy.n_heads=2 "
    "--policy.dim_feedforward=32 --policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1 "
    "--batch_size=4 --steps=4 --log_freq=1 --num_workers=1 --seed=3"
)


def ask(requests):
    python, variables = trainer_python()
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "requests.json"), Path(scratch, "answers.pickle")
        asked.write_text(json.dumps(requests, default=str))
        variables |= {"HF_HOME": scratch, "REFOLD_PLUGINS": str(PLUGIN)}
        run_offline(python, Path(__file__).with_name("link_side.py"), asked, answered, env=variables)
        return pickle.loads(answered.read_bytes())


def succeed(cli, *arguments):
    result = cli(*arguments)
    assert result.status == 0, result.err
    return result


def as_flags(*steps):
    return [part for step in steps for part in ("-t", step)]


def assert_same_item(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        if isinstance(value, np.ndarray):
            if value.ndim > 2 and (ours[key].dtype, value.dtype) == (np.uint8, np.float32):
                value = np.rint(value * 255).astype(np.uint8)  # lerobot heeds `return_uint8` only for video.
            assert (ours[key].dtype, ours[key].shape) == (value.dtype, value.shape), key
        np.testing.assert_array_equal(ours[key], value, key)


def test_items_equal_those_of_a_converted_copy(cli, samples, tmp_path):
    lossless = "encode: {format: png}"
    for number in range(3):
        write_aloha(tmp_path / f"aloha/episode_{number}.hdf5", 10 * number, compress=True)
    cases = {
        "rlds": (
            samples / "data/rlds/bridge_dataset",
            ["--fps", 5, "--split", "train[:3]", *as_flags("resize: {size: 32}")],
            ["--images", "-t", lossless],
        ),
        "video": (write_numbered(tmp_path / "v21", [5, 2, 6], version="v2.1"), [], []),
        "images": (samples / "data/lerobot/synth_image_v21", as_flags("trim: {start: 1}"), []),
        "depth": (samples / "data/lerobot/synth_image_depth_v30", [], []),
        "lab": (write_session(tmp_path / "session.h5"), ["--plugin", PLUGIN], ["--images"]),
        "hdf5": (tmp_path / "aloha", [], ["--images"]),
    }
    requests = []
    for name, (source, flags, to_copy) in cases.items():
        succeed(cli, "link", source, tmp_path / name / "link", *flags, *["--cache"] * (name in ("rlds", "video")))
        succeed(cli, "run", source, tmp_path / name / "copy", "--to", "lerobot", *flags, *to_copy)
        camera = next(
            key for key, field in refold.open(tmp_path / name / "copy").schema.items() if field.kind == "image"
        )
        for options in (
            {"offsets": {}},
            {"offsets": {"action": [-1, 0, 1, 2], camera: [-1, 0]}, "return_uint8": True, "episodes": [1]},
            {"offsets": {camera: [0]}, "flipped": True, "depth_output_unit": "m"},
        ):
            requests += [{"call": "items", "folder": tmp_path / name / side, **options} for side in ("link", "copy")]
    answers = ask(requests)
    for request, ours, theirs in zip(requests[::2], answers[::2], answers[1::2], strict=True):
        print(request)  # It is shown if the test fails.
        assert ours["length"] == theirs["length"]
        for index, item in theirs["items"].items():
            assert_same_item(ours["items"][index], item)


def test_workers_give_the_same_batches_under_fork_and_spawn(cli, tmp_path):
    succeed(cli, "link", write_numbered(tmp_path / "source", [9, 4, 8], "long"), tmp_path / "link")
    common = {"call": "batches", "folder": tmp_path / "link", "offsets": {"action": [0, 1], FRONT: [-1, 0]}}
    alone, *others = ask([{**common, "start": start} for start in (None, "fork", "spawn")])
    assert np.concatenate([batch["number"] for batch in alone]).tolist() == [*range(21)]
    np.testing.assert_equal(others, [alone, alone])


def test_a_chunk_that_lerobot_hands_the_model_inverts_to_the_recordings_own_poses(cli, tmp_path):
    episodes = [{"action": poses(n, 9), "state": poses(n + 5, 9), "task": "go"} for n in range(2)]
    fields = {key: {"parts": {"tool": {"span": [0, 7], "pose": "quat_xyzw"}}} for key in ("action", "state")}
    refold.rewrite(refold.from_episodes(episodes, fps=10, fields=fields), tmp_path / "source", to="lerobot")
    steps = as_flags(
        "window: {keys: [action], future: 4}",
        "delta: {keys: [action], frame: tool}",
        "convert_rotation: {keys: [action], to: rot6d_rows}",
    )
    succeed(cli, "link", tmp_path / "source", tmp_path / "link", *steps)
    (answer,) = ask([{"call": "items", "folder": tmp_path / "link", "offsets": {"action": [0, 1, 2, 3]}}])
    recipe = refold.Recipe.from_dict(refold.open(tmp_path / "link").history[-1]["recipe"])
    for index, item in answer["items"].items():
        _, trace = recipe.apply({"observation.state": item["observation.state"], "task": "go"})
        found = recipe.invert({"action": item["action"]}, trace)["action"]
        truth = episodes[index // 9]["action"][np.minimum(index % 9 + np.arange(4), 8)]
        np.testing.assert_allclose(found[:, :3], truth[:, :3], atol=1e-5)
        assert (Rotation.from_quat(found[:, 3:]).inv() * Rotation.from_quat(truth[:, 3:])).magnitude().max() < 1e-5


def train(line, output, *flags):
    """The losses that `lerobot-train` logs."""
    python, variables = trainer_python()
    assignments = [f"{name}={value}" for name, value in {**variables, "HF_HOME": output.parent / "home"}.items()]
    program, *arguments = shlex.split(line)
    command = [python.with_name(program), *arguments, *SMALL_ACT.split(), f"--output_dir={output}", *flags]
    done = subprocess.run([OFFLINE, "env", *assignments, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return re.findall(r"loss:(\S+) grdn:(\S+)", done.stderr + done.stdout)


def test_training_on_a_link_equals_training_on_a_copy_and_its_checkpoint_runs(cli, samples, tmp_path):
    source = samples / "data/lerobot/g1_av1_v30"
    steps = ["filter: {episodes: [0, 1]}", "trim: {stop: 24}", "resize: {size: [48, 64]}"]
    line = succeed(cli, "link", source, tmp_path / "link", "--cache", *as_flags(*steps)).out.splitlines()[-1]
    succeed(cli, "run", source, tmp_path / "copy", "--images", *as_flags(*steps, "encode: {format: png}"))
    chunk = ["--policy.chunk_size=6", "--policy.n_action_steps=6"]
    ours = train(line, tmp_path / "on_link", *chunk)
    theirs = train(line.replace(str(tmp_path / "link"), str(tmp_path / "copy")), tmp_path / "on_copy", *chunk)
    assert len(ours) == 4 and ours == theirs

    steps += ["window: {keys: [action], future: 6}", "delta: [action]"]
    line = succeed(cli, "link", source, tmp_path / "relative", *as_flags(*steps)).out.splitlines()[-1]
    train(line, tmp_path / "on_relative")
    runs = {"link": "on_link", "relative": "on_relative"}
    plain, relative = ask(
        [
            {
                "call": "commands",
                "checkpoint": tmp_path / run / "checkpoints/last/pretrained_model",
                "link": tmp_path / link,
                "source": source,
                "frame": 5,
            }
            for link, run in runs.items()
        ]
    )
    assert (480, 640, 3) in [np.shape(value) for value in plain["raw"].values()]
    np.testing.assert_allclose(plain["ours"], plain["theirs"], atol=1e-5)
    np.testing.assert_allclose(relative["ours"], relative["theirs"] + relative["raw"]["observation.state"], atol=1e-5)


def test_the_printed_line_runs_though_the_source_has_depth(cli, samples, tmp_path):
    said = succeed(cli, "link", samples / "data/lerobot/synth_multicam_depth_v30", tmp_path / "link")
    assert "the command leaves out" in said.err
    assert len(train(said.out.splitlines()[-1], tmp_path / "run")) == 4


def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    page, (python, variables) = ROOT / "docs/tutorial.md", trainer_python()
    printed = run_examples(page, tmp_path, python, {**variables, "HF_HOME": str(tmp_path / "home")})
    for language, _, text in blocks_of(page):
        for part in text.split("...\n") if language == "output" else ():
            assert part.strip("\n") in printed
