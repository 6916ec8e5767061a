import copy
import json

import numpy as np
import pytest

import refold
from refold import DataError, Field, UsageError
from refold.testing import check_transform, make_dataset
from tests.support import recipe

KEY = "language_instruction"


def changed(name, value, **options):
    return recipe({name: {"keys": ["text"], **options}}).apply({"text": value})[0]["text"]


@pytest.mark.parametrize(
    "step",
    [
        {"lowercase": [KEY]},
        {"strip": [KEY]},
        {"remove_prefix": [KEY]},
        {"replace": {"keys": [KEY], "pairs": {" ": "_"}}},
        {"template": {"keys": [KEY], "text": "{} at {observation/state}, {episode/success}"}},
    ],
)
def test_the_contract(step):
    check_transform(step)


@pytest.mark.parametrize("through", ["first", "last"])
def test_prefix_removal_matches_gr00t(samples, through):
    cases = json.loads((samples / "vectors/language.json").read_text())["remove_prefix"]
    step = recipe({"remove_prefix": {"keys": ["text"], "through": through}})
    assert cases
    for case in cases:
        assert step.apply({"text": case["input"]})[0]["text"] == case["expected"]
        assert step.apply({"text": np.array(case["input"])})[0]["text"] == case["expected"]
        assert step.apply_batch([{"text": text} for text in case["input"]])[0]["text"] == case["expected"]


def test_one_prefix_is_removed_unless_all_are_asked_for():
    assert changed("remove_prefix", "task: note: go") == "note: go"
    assert changed("remove_prefix", "task: note: go", through="last") == "go"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("task: go", "go"),
        (None, ""),
        ([], []),
        ([[], []], [[], []]),
        ([["a: b", None]], [["b", ""]]),
        ([["a: b"], ["c: d", "e"], []], [["b"], ["d", "e"], []]),
        (np.array([b"a: b"]), ["b"]),
    ],
)
def test_text_keeps_its_nesting_and_the_callers_dict_is_untouched(given, expected):
    observation = {"text": given, "other": "a: b"}
    before = copy.deepcopy(observation)
    outputs, _ = recipe({"remove_prefix": ["text"]}).apply(observation)
    assert outputs == {"text": expected, "other": "a: b"}
    np.testing.assert_equal(observation, before)


def test_case_trimming_and_replacing():
    assert changed("lowercase", "Pick ÅB") == "pick åb"
    assert changed("strip", " \ta b\n") == "a b"
    assert changed("strip", " go.", characters=".") == " go"
    assert changed("replace", "a_b\nc.*", pairs={"_": " ", "\n": " ", ".*": r"\1"}) == r"a b c\1"
    assert changed("replace", "ab a b", pairs={"a": "b", "b": "a", "ab": "x"}) == "x b a"


def test_a_template_fills_in_fields_and_never_reads_their_text_as_a_template():
    step = recipe({"template": {"keys": ["task"], "text": "{{{}}} State: {observation.state};"}})
    outputs, _ = step.apply({"task": "go {observation.state}", "observation.state": np.array([3, -1, 255])})
    assert outputs["task"] == "{go {observation.state}} State: 3 -1 255;"
    assert changed("template", ["a", None], text="<{text}>") == ["<a>", "<>"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("go", "would be lost"), ("{} {", "without its partner"), ("{text.__class__}", "no field 'text.__class__'")],
)
def test_a_bad_template_is_refused(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        changed("template", "a", text=text)


def test_numbers_are_no_text():
    with pytest.raises(UsageError, match="takes kind text"):
        changed("lowercase", np.ones(3))


def as_bytes(text, width=12):
    return np.array([*text.encode().ljust(width, b"\0")], np.int32)


def test_padded_bytes_are_read_as_utf8_and_come_back():
    texts = ["push", "déjà 猫", "", "twelve bytes"]
    dataset = make_dataset([Field("text", dtype="int32", shape=(12,))], [{"text": [as_bytes(t) for t in texts]}])
    check_transform({"decode_text": ["text"]}, dataset)
    step = recipe({"decode_text": ["text"]}).fit(dataset)
    outputs, trace = step.apply({"text": dataset[0]["text"]})
    assert outputs["text"] == texts
    with pytest.raises(DataError, match="takes 13 bytes"):
        step.invert({"text": "thirteen byte"}, trace)


@pytest.mark.parametrize(("row", "complaint"), [([97, 300], "300, which is no byte"), ([97, 255], "byte 1 is not")])
def test_bytes_that_are_no_text_are_refused(row, complaint):
    with pytest.raises(DataError, match=complaint):
        changed("decode_text", np.array(row))


def test_language_table_is_rewritten_as_text(samples, tmp_path):
    source, key = refold.open(samples / "data/rlds-schemas/language_table"), "observation/instruction"
    refold.rewrite(source, tmp_path / "out", recipe({"decode_text": [key]}))
    expected = [bytes(filter(None, row.tolist())).decode() for row in source[0][key]]
    assert any(expected)
    assert refold.open(tmp_path / "out")[0][key] == expected
