import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import refold
from refold import DataError, Recipe, UsageError
from refold.testing import make_dataset
from tests.support import recipe

FROZEN = Path(__file__).parents[1] / "frozen"
CLEAN = "prepare:\n  - filter: {where: reward, min: 1e-3, frames: any}\ntransforms:\n  - resize: {size: [8, 8]}\n"


def load(tmp_path, text, name="recipe.yaml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return Recipe.load(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (f"---\n# Größe\n\n{CLEAN}\n\nfields:\n", "utf-8"),
        (CLEAN.replace("[8, 8]", "8").replace("1e-3", "0.001"), "utf-8"),
        (CLEAN.replace("{size: [8, 8]}", "\n      size:\n        - '8'\n        - 08"), "utf-8"),
    ],
)
def test_a_recipe_as_people_save_it(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding=encoding) == load(tmp_path, CLEAN)


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n" for old, new in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "empty"),
        ("transform: []", "Did you mean 'transforms'?"),
        ("resize: {size: 8}", "Steps go in a list"),
        ("transforms:\n  resize: {size: 8}", "must be a list"),
        ("transforms:\n- resize:\n  size: 8", "Check the indentation"),
        ("transforms: []\ntransforms: []", "'transforms' is given twice"),
        ("transforms:\n\t- flip", "line 2: this is not valid YAML"),
        ("transforms:\n- drop: {keys: [*image]}", "needs quotes"),
        ("transforms: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("fields: {a: {knd: depth}}", "Did you mean 'kind'?"),
        ("version: 2", "needs a newer refold"),
        pytest.param(BOMB, "limit of 1 MiB", id="aliases"),
        pytest.param("a: &a [*a]", "limit of 1 MiB", id="cycle"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="large"),
        pytest.param("[" * 100_000, "limit of 32 levels", id="deep"),
    ],
)
def test_a_bad_recipe_file_is_refused_by_name(tmp_path, text, complaint):
    with pytest.raises(UsageError) as refusal:
        load(tmp_path, text)
    assert complaint in str(refusal.value) and "recipe.yaml" in str(refusal.value)


def test_a_fitted_recipe_survives_saving_pickling_and_threads(tmp_path):
    dataset = make_dataset()
    fitted = recipe({"resize": {"size": 8}}, {"random_rotate": {"degrees": 9}}, fields={"reward": {"unit": "m"}}).fit(
        dataset
    )
    fitted.save(tmp_path / "fitted.json")
    frame = dataset[0].frame(0)
    expected, trace = fitted.apply(frame, training=True, seed=1)
    for twin in (Recipe.load(tmp_path / "fitted.json"), pickle.loads(pickle.dumps(fitted))):
        with ThreadPoolExecutor(4) as pool:
            for found, _ in pool.map(lambda _, twin=twin: twin.apply(frame, training=True, seed=1), range(8)):
                np.testing.assert_equal(found, expected)
        assert twin.invert(expected, pickle.loads(pickle.dumps(trace)))["observation/image"].shape == (24, 32, 3)


def test_the_frozen_recipe_still_opens():
    frozen = Recipe.load(FROZEN / "recipe_v1.json")
    assert frozen.to_dict() == json.loads((FROZEN / "recipe_v1.json").read_text())
    assert frozen.apply({"image": np.zeros((6, 8, 3), np.uint8), "K": np.eye(3)})[0]["image"].shape == (4, 4, 3)


def test_the_frozen_output_still_opens_and_inverts(cli, tmp_path):
    assert refold.open(FROZEN / "output_v1").schema["K"].origin == "corner"
    assert cli("invert", FROZEN / "output_v1", tmp_path).status == 0
    episode = refold.open(tmp_path)[0]
    assert episode["image"].shape == (1, 6, 8, 3)
    np.testing.assert_allclose(episode["K"][0], [[9, 0, 4], [0, 9, 3], [0, 0, 1]])


def test_prepare_never_runs_on_the_robot():
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert (recipe(prepare=["flip_channels"]).apply({"image": image})[0]["image"] == image).all()


def test_only_targets_may_be_absent():
    dataset = make_dataset()
    cast = {"cast": {"keys": ["action", "reward"], "dtype": "float64"}}
    with pytest.raises(UsageError, match=r"step 1 \(cast\): the observation has no 'reward'.*`targets:`"):
        recipe(cast).fit(dataset).apply({"observation/state": np.zeros(7)})
    fitted = recipe(cast, targets=["action", "reward"]).fit(dataset)
    inputs, trace = fitted.apply({"observation": {"state": [0] * 7}})
    assert {key: value.dtype for key, value in inputs.items()} == {"observation/state": np.float32}
    assert fitted.invert({"action": np.ones((16, 7))}, trace)["action"].dtype == np.float32
    with pytest.raises(UsageError, match="Did you mean 'action'"):
        fitted.invert({"actions": np.ones(7)}, trace)
    with pytest.raises(DataError, match="field 'action'"):
        fitted.invert({"action": np.ones(8)}, trace)
    with pytest.raises(UsageError, match="another recipe"):
        recipe("flip").invert({"action": np.ones(7)}, trace)


def test_a_fitted_recipe_checks_its_input_but_takes_any_image_size_and_time_axes():
    fitted = recipe({"select": ["observation/image", "observation/state"]}, {"resize": {"size": 4}}).fit(make_dataset())
    good = {"observation/image": np.zeros((2, 9, 5, 3), np.uint8), "observation/state": np.zeros(7)}
    assert fitted.apply(good)[0]["observation/image"].shape == (2, 4, 4, 3)
    bad = [("state", np.zeros(6)), ("image", np.zeros((9, 5, 3))), ("image", np.zeros((3, 9, 5), np.uint8))]
    for name, value in bad:
        with pytest.raises(DataError, match=f"field 'observation/{name}'.*fitted to"):
            fitted.apply({**good, f"observation/{name}": value})


def test_axes_come_from_the_schema_and_never_from_rank():
    frames = {"x": np.zeros((5, 6, 3), np.uint8)}
    for shape, expected in ((None, (2, 2, 3)), ([None, None], (5, 2, 2))):
        fields = {"x": {"kind": "image", "shape": shape}}
        assert recipe({"resize": {"size": 2}}, fields=fields).apply(frames)[0]["x"].shape == expected


def test_collation():
    samples = [
        {"state": np.ones(2), "count": 1, "text": "a", "boxes": np.ones((2, 4)), "labels": [5, 6], "names": ["p"]},
        {"state": np.ones(2), "count": 2, "text": "b", "boxes": [], "labels": [], "names": ["q", "r"]},
    ]
    batch, _ = recipe().apply_batch(samples)
    assert (batch["text"], batch["names"], batch["count"].tolist()) == (["a", "b"], [["p"], ["q", "r"]], [1, 2])
    assert (batch["state"].shape, batch["boxes"].shape, batch["labels"].tolist()) == (
        (2, 2),
        (2, 2, 4),
        [[5, 6], [0, 0]],
    )
    assert batch["boxes_mask"].tolist() == batch["labels_mask"].tolist() == [[True, True], [False, False]]
    assert "state_mask" not in batch
    with pytest.raises(DataError, match="Add a `pad` or `resize` step"):
        recipe().apply_batch([{"image": np.zeros((side, 8, 3), np.uint8)} for side in (8, 9)])


def test_the_order_of_scopes_is_checked():
    schema = make_dataset().schema
    with pytest.raises(UsageError, match=r"step 2 \(filter\).*before step 1 \(random_flip\)"):
        recipe("random_flip", {"filter": {"episodes": [0]}}).plan(schema)
    with pytest.raises(UsageError, match="Move it to `transforms`"):
        recipe(prepare=["random_flip"]).plan(schema)


def test_fields_that_were_edited_after_fitting_are_not_ignored():
    saved = recipe({"resize": {"size": 8}}).fit(make_dataset()).to_dict()
    edited = Recipe.from_dict({**saved, "fields": {"observation/intrinsics": {"origin": "corner"}}})
    with pytest.raises(UsageError, match="has changed since the recipe was fitted"):
        edited.apply(make_dataset()[0].frame(0))
