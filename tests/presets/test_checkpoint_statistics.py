"""A preset takes a checkpoint's statistics, and then serves a robot with no dataset."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import refold
from tests.presets.stand_ins import load, recordings

IMAGE = np.zeros((30, 40, 3), np.uint8)
STATE = np.linspace(0, 1, 8, dtype=np.float32)
OBSERVATION = {"observation/image": IMAGE, "observation/state": STATE, "language_instruction": "go"}


def entry(low, high, width):
    named = {"min": low - 1, "max": high + 1, "q01": low, "q99": high, "mean": (low + high) / 2, "std": high - low}
    return {name: np.broadcast_to(value, width).tolist() for name, value in named.items()}


def written(path, data):
    path.write_text(json.dumps(data))
    return path


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("pi0", "openpi"),
        ("pi05", "openpi"),
        ("openvla", "openvla"),
        ("openvla-oft", "openvla"),
        ("octo", "openvla"),
        ("act", "lerobot"),
        ("diffusion", "lerobot"),
        ("smolvla", "lerobot"),
        ("gr00t", "lerobot"),
    ],
)
def test_it_serves_as_the_fitted_recipe_does(name, layout, tokenizer, tmp_path):
    fitted = load(name, tokenizer).fit(recordings([(30, 40)]))
    fitted.export_statistics(tmp_path / "statistics.json", layout)
    load(name, tokenizer, statistics=tmp_path / "statistics.json").save(tmp_path / "recipe.json")
    (tmp_path / "statistics.json").unlink()
    imported = refold.Recipe.load(tmp_path / "recipe.json")
    assert not imported.needs_fitting and not imported.fits
    output = fitted.plan(recordings([(30, 40)]).schema).run(recordings([(30, 40)])[0]).frame(0)["action"]
    results = []
    for recipe in (fitted, imported):
        inputs, trace = recipe.stream().apply(OBSERVATION)
        results.append([inputs, recipe.invert({"action": output}, trace)])
    np.testing.assert_equal(*results)


def test_openpis_padding_is_no_part_of_the_action(tokenizer, tmp_path):
    padded = {
        key: {name: [*entry(1, 3, width)[name], *[0] * (32 - width)] for name in ("mean", "std", "q01", "q99")}
        for key, width in (("actions", 7), ("state", 8))
    }
    recipe = load("pi0", tokenizer, statistics=written(tmp_path / "norm_stats.json", {"norm_stats": padded}))
    commands = recipe.invert({"action": np.zeros((50, 32))}, recipe.apply(OBSERVATION)[1])["action"]
    np.testing.assert_allclose(commands[0], [*(2 + STATE[:6]), 2])


def test_openvlas_key_and_mask(tokenizer, tmp_path):
    sets = {"bridge": {"action": entry(0, 1, 7)}, "aloha": {"action": {**entry(2, 4, 3), "mask": [False, True, True]}}}
    file = written(tmp_path / "config.json", {"model_type": "openvla", "norm_stats": sets})
    with pytest.raises(refold.UsageError, match="bridge, aloha. Say which with `statistics_key=NAME`"):
        load("openvla", tokenizer, statistics=file)
    recipe = load("openvla", tokenizer, statistics=file, statistics_key="aloha")
    commands = recipe.invert({"action": np.full(3, 31872)}, recipe.apply(OBSERVATION)[1])["action"]
    np.testing.assert_allclose(commands, [0, 3, 3], atol=1e-6)


@pytest.mark.parametrize("is_older", [False, True])
def test_gr00ts_groups_are_joined_in_their_order(is_older, tokenizer, tmp_path):
    groups = {
        "state": {"wrist": entry(0, 2, 5), "arm": entry(0, 4, 3)},
        "action": {"wrist": entry(0, 2, 2), "arm": entry(4, 8, 1)},
    }
    own = {"statistics": groups, "embodiment_tag": "mine"} if is_older else groups
    file = written(tmp_path / "statistics.json", {"gr1": {"action": {"arm": entry(0, 1, 9)}}, "mine": own})
    recipe = load("gr00t", tokenizer, statistics=file, statistics_key="mine")
    inputs, trace = recipe.apply(OBSERVATION)
    np.testing.assert_allclose(inputs["state"][:8], STATE / ([1] * 5 + [2] * 3) - 1, atol=1e-6)
    np.testing.assert_allclose(recipe.invert({"action": np.zeros((16, 132))}, trace)["action"][0], [1, 1, 6])


def test_a_real_lerobot_checkpoint(samples):
    folder = samples / "data/checkpoints/act"
    example = json.loads((folder / "example.json").read_text())
    recipe = refold.Recipe.load("act", statistics=next(folder.glob("policy_preprocessor_*.safetensors")))
    image = np.rint(np.moveaxis(example["observation"]["observation.images.top"], 0, 2) * 255).astype(np.uint8)
    inputs, trace = recipe.apply({**example["observation"], "observation.images.top": np.tile(image, (4, 4, 1))})
    assert inputs.keys() == {"observation.images.top", "observation.state"}
    inputs["observation.images.top"] = inputs["observation.images.top"][:, :4, :4]
    for key, values in inputs.items():
        np.testing.assert_allclose(values, example["inputs"][key][0], atol=1e-5)
    commands = recipe.invert({"action": np.array(example["predicted"])}, trace)["action"]
    np.testing.assert_allclose(commands, example["commands"], atol=1e-5)


def test_a_normalizers_own_statistics_of_each_camera(tmp_path):
    entries = {"action": entry(0, 1, 7), "observation.state": entry(0, 1, 8)}
    entries |= {"top": entry(0, 1, (3, 1, 1)), "side": entry(0.25, 0.5, (3, 1, 1))}
    tensors = {f"{key}.{name}": np.float32(v) for key, own in entries.items() for name, v in own.items()}
    save_file(tensors, tmp_path / "normalizer.safetensors")
    recipe = refold.Recipe.load("act", statistics=tmp_path / "normalizer.safetensors")
    inputs, _ = recipe.apply({"top": IMAGE, "side": IMAGE, "observation.state": STATE})
    assert (inputs["top"].mean(), inputs["side"].mean()) == (-0.5, -1.5)

    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "normalizer.safetensors").read_bytes()[:-9])
    with pytest.raises(refold.DataError, match="cut.safetensors.*not the state of LeRobot's normalizer"):
        refold.Recipe.load("act", statistics=tmp_path / "cut.safetensors")


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("pi05", {"action": entry(0, 1, 7), "observation.state": entry(0, 1, 8)}, "remove `delta` in a copy"),
        (
            "gr00t",
            {"mine": {part: {"arm": entry(0, 1, 8)} for part in ("state", "action", "relative_action")}},
            "also has statistics of relative actions",
        ),
    ],
)
def test_a_file_that_suggests_other_actions_draws_a_warning(name, data, told, tokenizer, tmp_path):
    with pytest.warns(refold.RefoldWarning, match=told):
        load(name, tokenizer, statistics=written(tmp_path / "statistics.json", data))


def test_the_commands_take_them(cli, tmp_path):
    refold.rewrite(recordings([(30, 40)]), tmp_path / "in", to="rlds")
    sets = {key: {"action": entry(0, high, 7), "proprio": entry(0, 1, 8)} for key, high in (("a", 1), ("b", 2))}
    flags = ["--recipe", "act", "--statistics", written(tmp_path / "sets.json", sets), "--statistics-key", "b"]
    assert cli("fit", tmp_path / "in", *flags, "--out", tmp_path / "fitted.json").status == 0
    assert refold.Recipe.load(tmp_path / "fitted.json").statistics()["action"]["std"].tolist() == [2] * 7
    assert cli("run", tmp_path / "in", tmp_path / "out", *flags).status == 0
    np.testing.assert_allclose(refold.open(tmp_path / "out")[0]["action"][:, 2], (0.25 - 1) / 2)
    assert cli("check", tmp_path / "in", *flags).status == 0
    assert "goes with --recipe" in cli("check", tmp_path / "in", *flags[2:]).err


def test_statistics_that_would_go_unused_are_refused(tmp_path):
    file = written(tmp_path / "stats.json", {"action": entry(0, 1, 7), "state": entry(0, 1, 8)})
    refold.Recipe.load("act").fit(recordings([(30, 40)])).save(tmp_path / "fitted.json")
    for recipe, options, told in [
        ("oxe/kuka", {"statistics": file}, "no `normalize` step"),
        (tmp_path / "fitted.json", {"statistics": file}, "it is fitted"),
        ("act", {"statistics_key": "a"}, "give that too"),
    ]:
        with pytest.raises(refold.UsageError, match=told):
            refold.Recipe.load(recipe, **options)


def test_pi0_fast_with_its_action_tokenizer(samples, tokenizer, tmp_path):
    file = written(tmp_path / "norm_stats.json", {"norm_stats": {"actions": entry(-2, 2, 7), "state": entry(0, 1, 8)}})
    with pytest.warns(refold.RefoldWarning, match="would fit another"):
        load("pi0-fast", tokenizer, statistics=file)
    recipe = load("pi0-fast", tokenizer, statistics=file, action_tokenizer=samples / "vectors/fast_tokenizer")
    episode = (dataset := recordings([(30, 40)]))[0]
    answer = recipe.plan(dataset.schema).run(episode).frame(0)["action"]
    _, trace = recipe.apply({**OBSERVATION, "observation/state": episode["observation/state"][0]})
    commands = recipe.invert({"action": answer}, trace)["action"]
    assert commands.shape == (50, 7)
    # Each coefficient is off by at most 0.05, the transform keeps lengths, and the statistics double them.
    recorded = episode["action"][np.minimum(np.arange(50), 4)]
    assert np.sqrt(np.mean((commands - recorded) ** 2, axis=0)).max() < 0.1


def test_gr00ts_file_says_what_is_relative(tokenizer, tmp_path):
    turned = [0.5, 0, 0, 0, -1, 0, 1, 0, 0]  # Half a unit along the tool's x, and a quarter turn about its z.
    groups = {
        "state": {"eef": entry(-1, 1, 9), "gripper": entry(0, 1, 1), "joint": entry(0, 1, 1)},
        "action": {"eef": entry(-1, 1, 9), "gripper": entry(2, 4, 1), "joint": entry(0, 1, 1)},
        "relative_action": {"eef": entry(np.array(turned), np.array(turned), (16, 9)), "joint": entry(4, 6, (16, 1))},
    }
    file = written(tmp_path / "statistics.json", {"mine": groups})
    recipe = load("gr00t-eef", tokenizer, ["action", "observation/state"], statistics=file)
    _, trace = recipe.apply({**OBSERVATION, "observation/state": np.float32([1, 1, 1, 0, 0, np.pi / 4, 0.5, 0.25])})
    commands = recipe.invert({"action": np.zeros((16, 132))}, trace)["action"]
    along = 1 + 0.5**1.5
    np.testing.assert_allclose(commands[3], [along, along, 1, 0, 0, 3 * np.pi / 4, 3, 5.25], atol=1e-6)

    del groups["relative_action"]
    with pytest.raises(refold.UsageError, match="no statistics of relative actions"):
        load("gr00t-eef", tokenizer, statistics=written(file, {"mine": groups}))
