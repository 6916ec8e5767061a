"""What the first release stored still opens, and gives the numbers that it gave then.

That release wrote all of tests/frozen/release-1 from made-up episodes. `source` is those episodes. `rewritten` is
`source` after `fitted_recipe.json`, `inverted` is that after `refold invert`, and `rewritten-again` is `inverted` as
LeRobot with a scaled action. `expected.json` holds what the functions in `RESULTS` returned.
"""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import refold

FOLDER = Path(__file__).parent / "frozen" / "release-1"


def mixture():
    train, val = (refold.open(FOLDER / "source", split) for split in ("train[:3]", "train[3:]"))
    return refold.Mixture({"lab": (train, 3.0), "field": (val, 1.0, ["flip_channels"])}, draws=20)


def mixture_loader():
    return refold.Loader(mixture(), refold.Recipe.load(FOLDER / "mixture_recipe.json"), batch_size=3, seed=5, workers=0)


def served(recipe, **source):
    observation = refold.open(FOLDER / "source")[1].frame(1)
    del observation["action"]
    inputs, trace = recipe.apply(observation, **source)
    commands = recipe.invert({"action": np.array([[0.5, -0.25], [0.0, 0.75]])}, trace)
    return {"fingerprint": recipe.fingerprint, "inputs": inputs, "commands": commands}


def resumed_batches():
    loader = mixture_loader()
    loader.load_state_dict(json.loads((FOLDER / "mixture_loader_state.json").read_text()))
    return [*loader, *islice(loader, 1)]


def stored(name):
    datasets = {split: refold.open(FOLDER / name, split) for split in refold.open(FOLDER / name).splits}
    return {split: [{key: episode[key] for key in episode} for episode in found] for split, found in datasets.items()}


def batches_of_rewritten():
    """The loader must skip the steps that are applied, and take their state from the dataset."""
    saved = json.loads((FOLDER / "fitted_recipe.json").read_text())
    unfitted = refold.Recipe.from_dict({name: section for name, section in saved.items() if name != "fitted"})
    return list(refold.Loader(refold.open(FOLDER / "rewritten", "train"), unfitted, 4, workers=0, shuffle=False))


RESULTS = {
    "mixture recipe, lab": lambda: served(refold.Recipe.load(FOLDER / "mixture_recipe.json"), source="lab"),
    "mixture recipe, field": lambda: served(refold.Recipe.load(FOLDER / "mixture_recipe.json"), source="field"),
    "mixture loader state": resumed_batches,
    "fitted recipe": lambda: served(refold.Recipe.load(FOLDER / "fitted_recipe.json")),
    "rewritten": lambda: stored("rewritten"),
    "rewritten, in the loader": batches_of_rewritten,
    "inverted": lambda: stored("inverted"),
    "rewritten again": lambda: stored("rewritten-again"),
}


def assert_same(found, expected, place):
    if isinstance(expected, dict):
        assert set(found) == set(expected), place
        for key in expected:
            assert_same(found[key], expected[key], f"{place}, {key}")
    elif isinstance(expected, list) and isinstance(expected[0], dict):
        for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_same(ours, theirs, f"{place}, {number}")
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, err_msg=place)
    else:
        assert np.asarray(found).tolist() == expected, place


@pytest.mark.parametrize("name", RESULTS)
def test_it_gives_the_recorded_numbers(name):
    assert_same(RESULTS[name](), json.loads((FOLDER / "expected.json").read_text())[name], name)


def test_the_fitted_recipe_still_makes_the_same_rewrite(tmp_path):
    refold.rewrite(refold.open(FOLDER / "source"), tmp_path, refold.Recipe.load(FOLDER / "fitted_recipe.json"))
    assert_same(stored(tmp_path), json.loads((FOLDER / "expected.json").read_text())["rewritten"], "rewritten")


def test_a_rewrite_that_it_finished_is_known_to_be_done(tmp_path):
    dest = shutil.copytree(FOLDER / "rewritten", tmp_path / "out", copy_function=shutil.copy)
    source, fitted = refold.open(FOLDER / "source"), refold.Recipe.load(FOLDER / "fitted_recipe.json")
    assert refold.rewrite(source, dest, fitted).reused == len(source)
    for other, recipe in ((source, None), (refold.open(FOLDER / "source", "train[:3]"), fitted)):
        with pytest.raises(refold.UsageError, match="another job"):
            refold.rewrite(other, dest, recipe)


@pytest.mark.parametrize("name", ["rewritten", "rewritten-again"])
def test_an_output_inverts_to_the_source(name, cli, tmp_path):
    assert cli("invert", FOLDER / name, tmp_path).status == 0
    found, source = (np.concatenate([e["action"] for e in refold.open(path)]) for path in (tmp_path, FOLDER / "source"))
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(source, axis=0), atol=1e-5)


def test_a_delta_that_the_release_fitted_by_position_keeps_its_commands():
    """The state is (shoulder, elbow) and the action (elbow, shoulder). The release took 52 - 10 and 11 - 50."""
    observation = {"observation.state": np.float32([10, 50])}
    with pytest.warns(refold.RefoldWarning, match="fitted by position"):
        old = refold.Recipe.load(FOLDER.parent / "delta_by_position_v1.json")
    new = refold.Recipe.from_dict([{"delta": "action"}]).fit(
        refold.from_episodes(
            [{**{key: [value] for key, value in observation.items()}, "action": [[52.0, 11.0]]}],
            fields={"observation.state": {"names": ["shoulder", "elbow"]}, "action": {"names": ["elbow", "shoulder"]}},
        )
    )
    for recipe, commands in ((old, [52, 11]), (new, [50, 10])):
        for each in (recipe, refold.Recipe.from_dict(recipe.to_dict())):
            assert each.invert({"action": np.zeros(2)}, each.apply(observation)[1])["action"].tolist() == commands
