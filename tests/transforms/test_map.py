import json

import numpy as np
import pytest

import refold
from refold import UsageError
from refold.testing import check_transform, make_dataset
from tests.support import recipe, write_rlds

KEY = "language_instruction"


@refold.register("test_scale")
def scale(value, by=2):
    return value * by


@refold.register("test_lengths")
def lengths(texts):
    return [len(text) for text in texts]


@pytest.mark.parametrize(
    "step",
    [
        {"map": {"keys": ["action"], "function": "test_scale", "arguments": {"by": 3}}},
        {"map": {"keys": [KEY, "observation/image"], "function": scale}},
        {"map": {"keys": [KEY], "function": "test_lengths", "batch": True, "into": "length", "dtype": "int64"}},
        {"copy": {KEY: ["a", "b"], "observation/*": "raw/*"}},
    ],
)
def test_the_contract(step):
    check_transform(step)


def test_one_copy_works_as_several_do():
    for names in ("a", ["a"], ["a", "b", "c"]):
        step = recipe({"copy": {"text": names}}, {"lowercase": ["a"]})
        batch, _ = step.apply_batch([{"text": "Go"}])
        assert batch == {"text": ["Go"], **{name: ["Go"] for name in names}, "a": ["go"]}


def test_a_copied_picture_is_a_camera_of_its_own():
    copied = {"copy": {"observation/image": "raw/image", "observation/depth": "raw/depth"}}
    step = recipe(copied, {"resize": {"keys": ["observation/image"], "size": [12, 16]}})
    schema = step.plan(make_dataset().schema).schema
    assert (schema["observation/depth"].size, schema["raw/depth"].size) == ((12, 16), (24, 32))


def test_a_copy_brings_its_mask_and_overwrites_nothing():
    observation = {"a": np.ones(2), "a_mask": np.array([True, False])}
    assert recipe({"copy": {"a": "b"}}).apply(observation)[0]["b_mask"].tolist() == [True, False]
    for names in ("a", ["b", "b"]):
        with pytest.raises(UsageError, match="exists already"):
            recipe({"copy": {"a": names}}).apply(observation)


def test_a_function_runs_on_pictures():
    image = np.arange(24 * 32 * 3, dtype=np.uint8).reshape(24, 32, 3)
    step = recipe({"map": {"keys": ["image"], "function": lambda image: image[:8], "shape": [8, None, 3]}})
    np.testing.assert_array_equal(step.apply({"image": image})[0]["image"], image[:8])


def test_a_batch_function_sees_the_whole_batch_and_is_left_for_the_loader(tmp_path):
    step = recipe({"map": {"keys": ["action"], "function": lambda rows: rows - rows.mean(0), "batch": True}})
    batch, _ = step.apply_batch([{"action": [1.0, 2.0]}, {"action": [3.0, 6.0]}])
    assert batch["action"].tolist() == [[-1, -2], [1, 2]]
    assert refold.rewrite(make_dataset(), tmp_path / "out", step, to="rlds").left_for_loader == ("step 1 (map)",)


def test_several_fields_feed_one():
    step = recipe({"map": {"keys": ["a", "b"], "function": np.dot, "into": "dot", "shape": []}})
    assert step.apply({"a": [1.0, 2.0], "b": [3.0, 4.0]})[0]["dot"] == 11


def test_a_function_cannot_edit_its_input():
    def zero(value):
        value[0] = 0
        return value

    given = np.ones(2)
    with pytest.raises(UsageError, match=r"step 1 \(map\), field 'a'.*read-only.*test_map.py"):
        recipe({"map": {"keys": ["a"], "function": zero}}).apply({"a": given})
    assert given.all()


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (lambda a: a / 2, {}, "Add `dtype: float64`"),
        (np.sum, {}, r"add `dtype: int64, shape: \[\]`"),
        (str, {"shape": []}, "add `dtype: string"),
        (lambda a: None, {}, "returned None"),
        (lambda a: {"a": a}, {}, "Return an array, numbers or text"),
        (lambda a: a[:0], {"batch": True}, "one result for each"),
        ("test_scal", {}, "Did you mean 'test_scale'"),
        ("os.getcwd", {}, "no function 'os.getcwd'"),
    ],
)
def test_a_result_that_was_not_planned_is_refused(function, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        recipe({"map": {"keys": ["a"], "function": function, **options}}).apply({"a": np.array([1, 2])})


def test_a_bare_callable_works_in_process_and_cannot_be_saved(tmp_path):
    source = write_rlds(tmp_path / "in")
    step = recipe({"map": {"keys": [KEY], "function": str.upper}})
    refold.rewrite(source, tmp_path / "out", step)
    assert refold.open(tmp_path / "out")[0][KEY] == [text.upper() for text in refold.open(source)[0][KEY]]
    with pytest.raises(UsageError, match="bare callable, which cannot be saved"):
        step.save(tmp_path / "recipe.json")
    assert not (tmp_path / "recipe.json").exists()
    recorded = json.loads((tmp_path / "out/refold.json").read_text())["history"][-1]["recipe"]
    with pytest.raises(UsageError, match="was not saved"):
        refold.Recipe.from_dict(recorded).apply({KEY: "go"})


def test_the_output_of_another_bare_callable_is_never_reused(tmp_path):
    source = write_rlds(tmp_path / "in")
    first, second = (recipe({"map": {"keys": [KEY], "function": lambda text, n=n: text * n}}) for n in (1, 2))
    refold.rewrite(source, tmp_path / "out", first)
    with pytest.raises(UsageError, match="overwrite"):
        refold.rewrite(source, tmp_path / "out", second)


def test_a_plugins_function_runs_from_the_command(tmp_path, cli, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    plugin = tmp_path / "shouting_plugin.py"
    plugin.write_text("import refold\n@refold.register('test_shout')\ndef shout(text):\n    return text + '!'\n")
    step = f"map: {{keys: [{KEY}], function: test_shout}}"
    assert cli("run", write_rlds(tmp_path / "in"), tmp_path / "out", "-t", step, "--plugin", plugin).status == 0
    assert {text[-1] for text in refold.open(tmp_path / "out")[0][KEY]} == {"!"}


def test_a_mapped_window_still_knows_its_present_frame():
    dataset = make_dataset(
        [refold.Field(key, shape=(1,)) for key in ("state", "action")],
        [{"state": np.array([[1.0], [2], [4], [8]]), "action": np.full((4, 1), 100.0)}],
    )
    steps = recipe(
        {"window": {"keys": "state", "future": 3}},
        {"map": {"keys": ["action", "state"], "function": lambda _, state: state, "into": "seen"}},
        {"delta": {"keys": "action", "state": "seen"}},
    )
    batch = next(iter(refold.Loader(dataset, steps, 4, shuffle=False)))
    assert batch["action"].ravel().tolist() == [99, 98, 96, 92]


def test_a_missing_input_does_not_wipe_out_the_value_that_it_would_change(tmp_path):
    (tmp_path / "table.csv").write_text("price,tax\n10,1\n20,\n")
    table = refold.open(tmp_path / "table.csv")
    add = {"keys": ["price", "tax"], "function": lambda price, tax: price + tax}
    with pytest.raises(refold.DataError, match=r"'price'.*it has a value, but 'tax'"):
        refold.rewrite(table, tmp_path / "lost", recipe({"map": {**add, "into": "price"}}))
    refold.rewrite(table, tmp_path / "kept", recipe({"map": {**add, "into": "total"}}))
    (written,) = (tmp_path / "kept").rglob("*.csv")
    assert written.read_text().replace('"', "").split()[-1] == "20,,"
