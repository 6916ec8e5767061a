"""Presets against lerobot's own dataset and processors, which get the statistics that the presets fitted.

The known differences:

- lerobot's `KEY_is_pad` is the negation of `KEY_mask`.
- The pi presets follow openpi. So lerobot is told to use relative actions, and for pi0-FAST quantiles, and its numbers
  differ by openpi's epsilon of 1e-6. It resizes pictures and pads vectors inside the model, so those are not compared.
- For pi0-FAST, lerobot keeps the task's case, and puts a second begin token before the answer.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import refold
from scripts.environments import run_offline, transformers_python
from tests.presets.stand_ins import recordings
from tests.presets.test_three_ways import samples_of

NAMES = ("act", "diffusion", "pi05", "pi0-fast")
TASK = "Put the RED_cup down"
BEGIN = 2


def load(name, vectors, **options):
    options["tokenizer"] = vectors / "text_tokenizer" if name.startswith("pi") else None
    options["action_tokenizer"] = vectors / "fast_tokenizer" if name == "pi0-fast" else None
    return refold.Recipe.load(name, **options)


@pytest.fixture(scope="module")
def folder(samples, tmp_path_factory):
    folder, vectors = tmp_path_factory.mktemp("processors"), samples / "vectors"
    tasks = refold.Recipe.from_dict([{"set_task": {"text": TASK.lower(), "replace": {"Stop.": TASK}}}])
    refold.rewrite(
        recordings([(16, 24)], lengths=(9, 4, 1)), folder / "dataset", tasks, to="lerobot", fps=10, images=True
    )
    for name in NAMES:
        load(name, vectors).fit(refold.open(folder / "dataset")).export_statistics(folder / f"{name}.json", "lerobot")
    python, variables = transformers_python()
    script = Path(__file__).with_name("processors_side.py")
    run_offline(python, script, folder, vectors, env={**variables, "HF_HOME": str(folder), "HF_HUB_OFFLINE": "1"})
    return folder


def side_by_side(name, folder, samples):
    """For each frame: lerobot's batch, the loader's sample, the task, the recipe's `invert` and the robot's trace."""
    dataset = refold.open(folder / "dataset")
    recipe = load(name, samples / "vectors", statistics=next((folder / name).glob("*normalizer*.safetensors")))
    theirs = pickle.loads((folder / "answers.pickle").read_bytes())[name]
    frames = [episode.frame(t) for episode in dataset for t in range(len(episode))]
    for batch, sample, frame in zip(theirs, samples_of(dataset, recipe)[0], frames, strict=True):
        _, trace = recipe.stream().apply({key: value for key, value in frame.items() if key != "action"})
        yield batch, sample, frame["task"], recipe.invert, trace


@pytest.mark.parametrize("name", ["act", "diffusion"])
def test_numbers_pictures_masks_and_commands(name, folder, samples):
    stream = refold.Recipe().stream()
    for theirs, ours, _, invert, trace in side_by_side(name, folder, samples):
        assert len(ours) == {"act": 4, "diffusion": 6}[name]
        for key, values in ours.items():
            expected = ~theirs[key.replace("_mask", "_is_pad")] if key.endswith("_mask") else theirs[key]
            assert values.shape == expected.shape, key
            np.testing.assert_allclose(values, expected, atol=1e-5, err_msg=key)
        commands = invert({"action": theirs["predicted"]}, trace)["action"]
        np.testing.assert_allclose(commands, theirs["commands"], atol=1e-5)
        if name == "act":
            np.testing.assert_allclose(stream.ensemble(commands), theirs["ensembled"], atol=1e-5)


def test_pi05(folder, samples):
    for theirs, ours, _, invert, trace in side_by_side("pi05", folder, samples):
        np.testing.assert_array_equal(ours["task"], theirs["observation.language.tokens"])
        np.testing.assert_array_equal(ours["task_mask"], theirs["observation.language.attention_mask"])
        np.testing.assert_array_equal(ours["action_mask"], ~theirs["action_is_pad"])
        np.testing.assert_allclose(ours["state"][:8], theirs["observation.state"], atol=1e-5)
        np.testing.assert_allclose(ours["action"][:, :7], theirs["action"], atol=1e-5)
        commands = invert({"action": np.pad(theirs["predicted"], [(0, 0), (0, 25)])}, trace)["action"]
        np.testing.assert_allclose(commands, theirs["commands"], atol=1e-5)


def test_pi0_fast(folder, samples):
    tasks = set()
    for theirs, ours, task, invert, trace in side_by_side("pi0-fast", folder, samples):
        prompt = theirs["observation.language.tokens"][theirs["observation.language.attention_mask"]]
        assert np.array_equal(ours["task"][ours["task_mask"]], prompt) == (task == task.lower())
        assert [BEGIN, *ours["action"]] == theirs["action.tokens"][theirs["action.token_mask"]].tolist()
        np.testing.assert_allclose(ours["state"][:8], theirs["observation.state"], atol=1e-5)
        np.testing.assert_equal(
            invert({"action": theirs["action.tokens"]}, trace), invert({"action": ours["action"]}, trace)
        )
        tasks.add(task)
    assert tasks == {TASK, TASK.lower()}
