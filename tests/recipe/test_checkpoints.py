"""Checkpoints that lerobot 0.7.1 wrote, each with what its own processors gave."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refold
from refold import Recipe, RefoldError, RefoldWarning
from scripts.environments import ROOT, run_offline
from tests.numbered import read_json
from tests.support import recipe

POLICIES = ["act", "smolvla", "pi0", "pi05", "pi0_fast"]
STATE, TOP = "observation.state", "observation.images.top"
JOINTS = [f"joint{number}" for number in range(7)]
BEFORE, AFTER = "policy_preprocessor.json", "policy_postprocessor.json"


@pytest.fixture
def act(samples, tmp_path):
    return Path(shutil.copytree(samples / "data/checkpoints/act", tmp_path / "act", copy_function=shutil.copyfile))


def observation_of(example):
    given = example["observation"]
    pixels = np.rint(np.moveaxis(np.array(given[TOP]), 0, -1) * 255).astype(np.uint8)
    return {STATE: np.array(given[STATE], np.float32), TOP: pixels, "task": given["task"]}


def assert_gives_the_example(loaded, example):
    inputs, trace = loaded.apply(observation_of(example))
    for key, (expected,) in example["inputs"].items():
        if key == "task":
            assert inputs[key] == expected
        else:
            np.testing.assert_allclose(np.asarray(inputs[key], float), expected, atol=1e-5, err_msg=key)
    commands = loaded.invert({"action": np.array(example["predicted"][0], np.float32)}, trace)
    np.testing.assert_allclose(commands["action"], example["commands"][0], atol=1e-5)


def edit(file, change):
    data = read_json(file)
    change(data)
    file.write_text(json.dumps(data))


def edit_statistics(folder, change):
    for file in folder.glob("policy_*.safetensors"):
        save_file(change(load_file(file)), file)


def make_old(folder, robot=""):
    """Its statistics move among the weights, as before lerobot had processors."""
    tensors = {"model.backbone.weight": np.zeros(3 << 20, np.float32)}
    for name, values in load_file(next(folder.glob("policy_pre*.safetensors"))).items():
        key, _, statistic = name.rpartition(".")
        module = "unnormalize_outputs" if key == "action" else "normalize_inputs"
        tensors[f"{module}.{robot}buffer_{key.replace('.', '_')}.{statistic}"] = values
    for file in folder.glob("policy_*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("policy", POLICIES)
def test_the_example_is_met_before_and_after_saving_and_printing(cli, samples, tmp_path, policy):
    folder = shutil.copytree(samples / "data/checkpoints" / policy, tmp_path / policy, copy_function=shutil.copyfile)
    example, loaded = read_json(folder / "example.json"), Recipe.load(folder)
    assert_gives_the_example(loaded, example)
    (tmp_path / "printed.yaml").write_text(cli("presets", folder).out)
    assert_gives_the_example(Recipe.load(tmp_path / "printed.yaml"), example)
    loaded.save(tmp_path / "saved.json")
    folder.rename(tmp_path / "gone")
    assert_gives_the_example(Recipe.load(tmp_path / "saved.json"), example)


def test_it_needs_neither_lerobot_nor_pytorch(samples):
    load = f"import sys, refold; refold.Recipe.load({str(samples / 'data/checkpoints/pi05')!r}); print(*sys.modules)"
    assert not {"torch", "lerobot"} & set(subprocess.check_output([sys.executable, "-c", load], text=True).split())


def test_the_trainers_output_folder_leads_to_its_last_checkpoint(act, tmp_path):
    (tmp_path / "run/checkpoints/last").mkdir(parents=True)
    example = read_json(act / "example.json")
    act.rename(tmp_path / "run/checkpoints/last/pretrained_model")
    assert_gives_the_example(Recipe.load(tmp_path / "run"), example)


def test_an_older_checkpoint_has_its_statistics_among_the_weights(act):
    assert_gives_the_example(Recipe.load(make_old(act)), read_json(act / "example.json"))


def test_statistics_under_a_robots_name_are_listed_and_can_be_chosen(act):
    edit_statistics(act, lambda tensors: {f"so100.buffer.{name}": values for name, values in tensors.items()})
    with pytest.raises(RefoldError, match=r"keys found are: .*so100\.buffer\.action.*statistics_key"):
        Recipe.load(act)
    assert_gives_the_example(Recipe.load(act, statistics_key="so100"), read_json(act / "example.json"))


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])


def narrower(tensors):
    return {name: values[:6] if values.shape == (7,) else values for name, values in tensors.items()}


DAMAGE = {
    "cut statistics": (lambda f: cut(next(f.glob("policy_pre*.safetensors"))), r"normalizer_processor\.safetensors"),
    "cut weights": (lambda f: cut(make_old(f) / "model.safetensors"), "no whole safetensors file"),
    "lost statistics": (lambda f: next(f.glob("policy_pre*.safetensors")).unlink(), "statistics is missing"),
    "another width": (lambda f: edit_statistics(f, narrower), r"shape \(6,?\), but the model takes 7"),
    "no action": (
        lambda f: edit_statistics(f, lambda t: {n: v for n, v in t.items() if "action" not in n}),
        "lerobot would leave it unscaled. The keys found are: .*observation.state",
    ),
    "cut JSON": (lambda f: cut(f / BEFORE), BEFORE),
    "no way back": (lambda f: (f / AFTER).unlink(), AFTER),
    "steps that are no list": (lambda f: edit(f / BEFORE, lambda d: d.update(steps=3)), "not as lerobot writes it"),
    "an unknown step": (
        lambda f: edit(f / BEFORE, lambda d: d["steps"].append({"registry_name": "groot_pack", "config": {}})),
        "groot_pack.*does not know this step",
    ),
    "an unknown step afterwards": (
        lambda f: edit(f / AFTER, lambda d: d["steps"].append({"registry_name": "gripper_flip", "config": {}})),
        "gripper_flip.*does not know this step",
    ),
    "another way back": (lambda f: edit(f / AFTER, lambda d: d["steps"].pop(0)), "does not undo"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_gets_one_clear_message(act, damage, message):
    damage(act)
    with pytest.raises(RefoldError, match=message):
        Recipe.load(act)


def test_a_class_is_never_imported(act, tmp_path, monkeypatch):
    (tmp_path / "own_processor.py").write_text("class Step: ...")
    monkeypatch.syspath_prepend(tmp_path)
    edit(act / BEFORE, lambda data: data["steps"].append({"class": "own_processor.Step", "config": {}}))
    with pytest.raises(RefoldError, match=r"own_processor\.Step"):
        Recipe.load(act)
    assert "own_processor" not in sys.modules


def test_a_missing_tokenizer_can_be_named(samples, tmp_path):
    original = samples / "data/checkpoints/smolvla"
    folder = shutil.copytree(original, tmp_path / "smolvla", ignore=shutil.ignore_patterns("tokenizer"))
    with pytest.raises(RefoldError, match="is not in the checkpoint.*`tokenizer=`"):
        Recipe.load(folder)
    assert_gives_the_example(Recipe.load(folder, tokenizer=original / "tokenizer"), read_json(folder / "example.json"))


@pytest.mark.parametrize(
    ("files", "trainer", "preset", "statistics"),
    [
        ({"params/x": "", "assets/droid/norm_stats.json": "{}"}, "openpi", "pi0", "assets/droid/norm_stats.json"),
        ({"statistics.json": "{}", "embodiment_id.json": "{}"}, "GR00T", "gr00t", "statistics.json"),
        ({"experiment_cfg/metadata.json": "{}"}, "GR00T", "gr00t", "experiment_cfg/metadata.json"),
        ({"config.json": '{"model_type": "openvla", "norm_stats": {}}'}, "OpenVLA", "openvla", "config.json"),
        ({"dataset_statistics.json": "{}"}, "OpenVLA", "openvla", "dataset_statistics.json"),
    ],
)
def test_another_trainers_checkpoint_gets_its_preset_line(tmp_path, files, trainer, preset, statistics):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(RefoldError, match=f"checkpoint of {trainer}") as caught:
        Recipe.load(tmp_path)
    assert f"Recipe.load({preset!r}, statistics={str(tmp_path / statistics)!r})" in str(caught.value)


@pytest.mark.slow
def test_from_the_hub_the_weights_are_not_fetched(samples, act, tmp_path):
    served = tmp_path / "served/lab"
    shutil.copytree(make_old(act), served / "old/main")
    shutil.copytree(samples / "data/checkpoints/smolvla", served / "new/main", copy_function=shutil.copyfile)
    (served / "new/main").chmod(0o755)
    shutil.copy(act / "model.safetensors", served / "new/main")
    for name in ("old", "new"):
        save = f"import refold; refold.Recipe.load('hf://lab/{name}').save({str(tmp_path / f'{name}.json')!r})"
        (tmp_path / f"{name}.py").write_text(save)
    steps = json.dumps({name: {"script": str(tmp_path / f"{name}.py")} for name in ("old", "new")})
    seen = json.loads(run_offline(sys.executable, ROOT / "tests/formats/hub_stand_in.py", tmp_path, steps))
    assert "model.safetensors" not in seen["new"]["sent"]
    assert seen["old"]["sent"]["model.safetensors"] < (act / "model.safetensors").stat().st_size / 2
    for name in ("old", "new"):
        example = read_json(served / name / "main/example.json")
        assert_gives_the_example(Recipe.load(tmp_path / f"{name}.json"), example)


def recordings(folder, *steps, size=(4, 4), camera=TOP, names=JOINTS, fps=30, scale=1, act=None):
    """Their numbers lie well within the statistics of `act`."""
    rng, statistics = np.random.default_rng(0), load_file(next(act.glob("policy_pre*.safetensors")))
    episode = {camera: rng.integers(0, 255, (20, *size, 3), np.uint8), "task": "Pick up the red_cup"}
    for key in (STATE, "action"):
        values = statistics[f"{key}.mean"] + statistics[f"{key}.std"] * rng.uniform(-0.5, 0.5, (20, 7))
        episode[key] = (values * scale).astype(np.float32)
    dataset = refold.from_episodes([episode], fps=fps, fields={key: {"names": names} for key in (STATE, "action")})
    refold.rewrite(dataset, folder, recipe(*steps), to="lerobot", images=True)
    return folder


def test_what_the_data_went_through_comes_first_and_is_undone_last(cli, act, tmp_path):
    source = recordings(tmp_path / "source", size=(8, 8), act=act)
    steps = ["resize: {size: [4, 4]}", "window: {keys: [action], future: 3}", "delta: [action]"]
    assert cli("link", source, tmp_path / "link", *(part for step in steps for part in ("-t", step))).status == 0
    shutil.rmtree(source)  # The robot has only the link.
    example, loaded = read_json(act / "example.json"), Recipe.load(act, trained_on=tmp_path / "link")
    observation = observation_of(example)
    observation[TOP] = np.full((8, 8, 3), 90, np.uint8)
    inputs, trace = loaded.apply(observation)
    expected, _ = Recipe.load(act).apply({**observation, TOP: observation[TOP][:4, :4]})
    np.testing.assert_array_equal(inputs[TOP], expected[TOP])
    commands = loaded.invert({"action": np.array(example["predicted"][0], np.float32)}, trace)["action"]
    np.testing.assert_allclose(commands, example["commands"][0] + observation[STATE], atol=1e-5)


def test_per_frame_deltas_are_refused_under_a_policy_that_predicts_chunks(act, tmp_path):
    with pytest.raises(RefoldError, match="relative to its own state.*`window` before `delta`"):
        Recipe.load(act, trained_on=recordings(tmp_path / "deltas", {"delta": ["action"]}, act=act))


def test_a_history_that_is_not_named_gets_a_warning(act, tmp_path):
    data = recordings(tmp_path / "small", {"resize": {"size": [4, 4]}}, size=(8, 8), act=act)
    (act / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "lab/x", "root": str(data)}}))
    with pytest.warns(RefoldWarning, match="went through resize.*trained_on="):
        Recipe.load(act)
    assert refold.open(data) and Recipe.load(act, trained_on=refold.open(data)).steps[0].transform.step_name == "resize"


@pytest.mark.parametrize(
    ("differences", "status", "told"),
    [
        ({}, 0, "within training's range"),
        ({"scale": np.array([1, 1, 180 / np.pi * 3, 1, 1, 1, 1])}, 1, "Dimension 2 (joint2) lies between"),
        ({"camera": "observation.images.front"}, 1, "rename: {observation.images.front: observation.images.top}"),
        ({"names": JOINTS[::-1]}, 1, "Its dimensions are joint6"),
        ({"size": (6, 8)}, 0, "Its pictures are 6x8, and those in training were 4x4"),
        ({"fps": 15}, 0, "recorded at 15 fps, and the policy was trained at 30"),
    ],
)
def test_check_tells_whether_recordings_fit(cli, act, tmp_path, differences, status, told):
    trained_on, robot = recordings(tmp_path / "training", act=act), recordings(tmp_path / "r", act=act, **differences)
    result = cli("check", robot, "--recipe", act, "--trained-on", trained_on)
    assert result.status == status, result.out + result.err
    assert told in " ".join(result.out.split())
