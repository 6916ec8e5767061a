import base64
import gzip
import json
import pickle
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

import refold
from refold import DataError, Field, RefoldWarning, UsageError
from refold.testing import check_transform, make_dataset
from refold.utils import limits
from tests.support import recipe, write_rlds

KEY = "language_instruction"
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "go", "left", "stop", "open", "the", "drawer", "."]
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
TINY = {
    "version": "1.0",
    "added_tokens": [{"id": id, "content": word, "special": True, **FLAGS} for id, word in enumerate(WORDS[:4])],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
}


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/tokenizer.json").write_text(json.dumps(TINY))
    return tmp_path / "tiny"


@pytest.fixture
def merges(tmp_path):
    (tmp_path / "merges.txt.gz").write_bytes(gzip.compress(b"#version: 0.2\nc a\nca t</w>\n"))
    return tmp_path / "merges.txt.gz"


@pytest.fixture(scope="module")
def clip(samples):
    return tokenizing(samples / "data/clip/bpe_simple_vocab_16e6.txt.gz")


@pytest.fixture(scope="module")
def clip_vectors(samples):
    return json.loads((samples / "vectors/clip_text.json").read_text())


def tokenizing(tokenizer, key="text", **options):
    return recipe({"tokenize": {"keys": [key], "tokenizer": tokenizer, **options}})


def one(step, text):
    outputs, _ = step.apply({"text": text})
    return outputs["text"].tolist()


def many(step, texts):
    return step.apply_batch([{"text": text} for text in texts])


def decoded(step, ids):
    return step.invert({"text": ids}, step.apply({"text": ""})[1])["text"]


def test_clip_texts_match(clip, clip_vectors):
    for case in clip_vectors["texts"]:
        assert one(clip, case["text"]) == case["ids"], case["text"]
        assert decoded(clip, case["ids"]) == case["decoded"]
    batch, _ = many(clip, [case["text"] for case in clip_vectors["texts"]])
    rows = [ids[mask].tolist() for ids, mask in zip(batch["text"], batch["text_mask"], strict=True)]
    assert rows == [case["ids"] for case in clip_vectors["texts"]]


def test_clip_batches_and_decodes_match(clip, clip_vectors):
    for case in clip_vectors["batches"]:
        batch, trace = many(clip, case["texts"])
        assert (batch["text"].dtype, batch["text_mask"].dtype) == (np.int64, np.bool_)
        assert batch["text"].tolist() == case["ids"]
        assert batch["text_mask"].sum(1).tolist() == case["lengths"]
        assert clip.invert(batch, trace) == clip.invert({"text": case["ids"]}, trace) == {"text": case["decoded"]}
    for case in clip_vectors["decodes"]:
        assert decoded(clip, case["ids"]) == case["decoded"]


def test_raw_text_beside_clip_tokens_matches(clip, clip_vectors):
    for case in clip_vectors["merges"]:
        batch, _ = many(recipe({"copy": {"text": "raw"}}, *clip.transforms), case["examples"])
        assert [batch["raw"], batch["text"].tolist()] == case["expected"]


@pytest.mark.slow
def test_tokenizers_by_name_match_transformers(samples):
    cases = json.loads((samples / "vectors/language.json").read_text())["tokenize"]
    assert cases
    # Each is fetched by its name once, and then serves all its cases.
    fetched = {name: tokenizing(name).transforms[0].definition for name in {case["tokenizer"] for case in cases}}
    for case in cases:
        options = {name.removeprefix("model_"): value for name, value in case["options"].items()}
        step = tokenizing(fetched[case["tokenizer"]], **options)
        texts = np.atleast_1d(case["input"]).tolist()
        for outputs, trace in (many(step, texts), step.apply({"text": texts})):
            assert outputs["text"].tolist() == case["ids"]
            assert outputs["text_mask"].tolist() == case["mask"]
            assert step.invert(outputs, trace) == {"text": case["decoded"]}
            assert step.invert({"text": outputs["text"]}, trace) == {"text": case["decoded"]}


def test_a_tokenizer_without_a_pad_token_works_and_says_what_pads(samples):
    with pytest.warns(RefoldWarning, match="id 50256 pads. Choose one with `pad_token`"):
        assert one(tokenizing("openai-community/gpt2"), "go") == [2188]


def test_without_a_pad_token_a_batch_is_still_padded_and_masked(tiny):
    (tiny / "tokenizer.json").write_text(json.dumps(TINY).replace("[PAD]", "</s>"))
    with pytest.warns(RefoldWarning, match="id 3 pads"):
        batch, _ = many(tokenizing(tiny), ["go", ""])
    assert batch["text"].tolist() == [[1, 4, 2], [1, 2, 3]]
    assert batch["text_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


@pytest.mark.parametrize("form", [list, np.array])
def test_two_strings_in_a_row_are_no_sentence_pair_and_the_callers_dict_is_untouched(tiny, form):
    texts = form([["go left", "stop"]])
    observation = {"text": texts}
    assert tokenizing(tiny).apply(observation)[0]["text"].tolist() == [[[1, 4, 5, 2], [1, 6, 2, 3]]]
    assert list(observation) == ["text"] and observation["text"] is texts
    np.testing.assert_array_equal(texts, [["go left", "stop"]])


def test_a_literal_end_marker_is_ordinary_text_to_clip(clip):
    assert one(clip, "<|endoftext|>") == [49406, 27, 347, 40786, 4160, 91, 285, 49407]


def test_reading_special_tokens_in_text_can_be_switched(tiny, merges):
    assert one(tokenizing(tiny), "[SEP]") == [1, 2, 2]
    assert one(tokenizing(tiny, parse_special=False), "[SEP]") == [1, 0, 0, 0, 2]
    assert one(tokenizing(merges, parse_special=True), "<|endoftext|>") == [514, 515, 515]
    assert one(tokenizing(merges), "<|endoftext|>").count(515) == 1


def test_decoding_takes_lists_and_arrays_and_leaves_no_marker(merges):
    step, ids = tokenizing(merges), [514, 320, 513, 515, 0]
    assert one(step, "A cat") == ids[:4]
    assert decoded(step, ids) == decoded(step, np.array(ids)) == decoded(step, tuple(ids)) == "a cat"
    assert decoded(step, [ids, ids]) == ["a cat", "a cat"]
    assert decoded(step, [ids, [513], []]) == ["a cat", "cat", ""]
    assert decoded(step, []) == ""


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_mask_shows_a_real_token_that_has_the_pad_id(merges, side):
    step = tokenizing(merges, padding_side=side)
    batch, trace = many(step, ["!$", "a"])
    turn = 1 if side == "left" else 0
    assert batch["text"].tolist() == [[514, 0, 259, 515], np.roll([514, 320, 515, 0], turn).tolist()]
    assert batch["text_mask"].tolist() == [[1, 1, 1, 1], np.roll([1, 1, 1, 0], turn).tolist()]
    assert step.invert({"text": batch["text"]}, trace) == {"text": ["!$", "a"]}


def test_a_chosen_pad_token_is_told_from_text_by_the_mask(tiny):
    step = tokenizing(tiny, pad_token=".", add_special=False)
    batch, trace = many(step, ["go left stop", "go."])
    assert batch["text"].tolist() == [[4, 5, 6], [4, 10, 10]]
    assert step.invert(batch, trace) == {"text": ["go left stop", "go."]}


@pytest.mark.parametrize(("options", "width"), [({}, 0), ({"padding": "max_length", "max_length": 5}, 5)])
def test_an_empty_batch_has_no_rows(tiny, options, width):
    step = recipe({"copy": {"caption": "text"}}, *tokenizing(tiny, **options).transforms)
    batch, _ = step.apply_batch([])
    assert batch["caption"] == []
    assert batch["text"].shape == batch["text_mask"].shape == (0, width)


def test_repeated_texts_each_get_their_row(tiny):
    batch, _ = many(tokenizing(tiny, suffix=[10]), ["go", "stop", "go"])
    assert batch["text"].tolist() == [[1, 4, 2, 10], [1, 6, 2, 10], [1, 4, 2, 10]]


def test_none_is_the_empty_string(tiny):
    assert one(tokenizing(tiny), None) == [1, 2]
    assert many(tokenizing(tiny), [None, "go"])[0]["text"].tolist() == [[1, 2, 3], [1, 4, 2]]


def test_a_lone_string_comes_back_alone_and_a_batch_as_a_list(tiny):
    step = tokenizing(tiny)
    assert step.invert(*step.apply({"text": "go"})) == {"text": "go"}
    assert step.invert(*many(step, ["go"])) == {"text": ["go"]}


@pytest.mark.parametrize("form", [list, np.array])
def test_time_axes_are_kept_after_prefix_removal(tiny, form):
    step = recipe({"remove_prefix": ["text"]}, *tokenizing(tiny).transforms)
    texts = [["task: go left", "stop"], ["go", ""]]
    expected = [[[1, 4, 5, 2], [1, 6, 2, 3]], [[1, 4, 2, 3], [1, 2, 3, 3]]]
    for outputs, trace in (step.apply({"text": form(texts)}), many(step, form(texts))):
        assert outputs["text"].tolist() == expected
        np.testing.assert_array_equal(outputs["text_mask"], np.not_equal(expected, 3))
        assert step.invert(outputs, trace) == {"text": [["go left", "stop"], ["go", ""]]}


@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 3}])
def test_an_earlier_mask_of_frames_is_kept(tiny, options):
    step = tokenizing(tiny, **options)
    outputs, trace = step.apply({"text": ["go", ""], "text_mask": np.array([False, True])})
    assert outputs["text_mask"].tolist() == [[0, 0, 0], [1, 1, 0]]
    assert step.invert(outputs, trace)["text_mask"].tolist() == [False, True]
    with pytest.raises(UsageError, match="no mask of 'text'"):
        step.apply({"text": "go", "text_mask": 1.5})


def test_lists_of_differing_length_are_padded(tiny):
    batch, _ = many(tokenizing(tiny, padding_side="left"), [["go left", "go"], ["stop"]])
    assert batch["text"][batch["text_mask"]].tolist() == [1, 4, 5, 2, 1, 4, 2, 1, 6, 2]
    assert batch["text_mask"].shape == (2, 2, 4)
    assert one(tokenizing(tiny), [["go"], ["stop", ""]]) == [[[1, 4, 2], [3, 3, 3]], [[1, 6, 2], [1, 2, 3]]]


def test_cutting_keeps_the_markers_and_padding_reaches_max_length(tiny):
    batch, _ = many(tokenizing(tiny, max_length=4, padding="max_length"), ["open the drawer", ""])
    assert batch["text"].tolist() == [[1, 7, 8, 2], [1, 2, 3, 3]]
    assert batch["text_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]


def test_a_folders_settings_are_the_defaults(tiny):
    settings = {"pad_token": {"content": "[UNK]"}, "padding_side": "left", "model_max_length": 4}
    (tiny / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.warns(RefoldWarning, match="fills the tokenizer's 4 tokens"):
        batch, _ = many(tokenizing(tiny), ["open the drawer", "go"])
    assert batch["text"].tolist() == [[1, 7, 8, 2], [0, 1, 4, 2]]


@pytest.mark.parametrize("suffix", ["stop", [6]])
def test_a_suffix_ends_the_row_and_is_cut_first(tiny, suffix):
    step = tokenizing(tiny, suffix=suffix, max_length=4)
    batch, trace = many(step, ["go", "go left"])
    assert batch["text"].tolist() == [[1, 4, 2, 6], [1, 4, 5, 2]]
    assert step.invert(batch, trace) == {"text": ["go", "go left"]}


@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"padding": "max_length", "max_length": 6}])
@pytest.mark.parametrize("field", [Field(KEY, "text", "string"), Field("episode/goal", "text", "string")])
def test_the_contract(tiny, options, field):
    check_transform(tokenizing(tiny, field.key, **options).transforms[0], make_dataset([field, Field("action")]))


@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 5}])
@pytest.mark.parametrize(
    ("shape", "texts", "lengths"),
    [((), ["go left", "", "stop"], [4, 2, 3]), ((None,), [["go left", "go"], [], ["stop"]], [[4, 3], [], [3]])],
)
def test_rows_are_stored_and_inverted(tiny, tmp_path, cli, options, shape, texts, lengths):
    source = write_rlds(tmp_path / "in", [Field("text", "text", "string", shape)], [{"text": texts}])
    step = json.dumps(tokenizing(tiny, **options).to_dict()["transforms"][0])
    assert cli("run", source, tmp_path / "out", "-t", step).status == 0
    stored = refold.open(tmp_path / "out")
    assert (stored.schema["text"].kind, stored.schema["text"].fill) == ("tokens", 3)
    assert [mask.sum(-1).tolist() for mask in stored[0]["text_mask"]] == lengths
    shutil.rmtree(tiny)
    result = cli("invert", tmp_path / "out", tmp_path / "back")
    assert result.status == 0, result.err
    assert list(refold.open(tmp_path / "back").schema) == ["text"]
    assert refold.open(tmp_path / "back")[0]["text"] == texts


@pytest.mark.parametrize("fitted", [False, True])
def test_a_saved_recipe_needs_neither_the_file_nor_the_hub(tiny, tmp_path, fitted):
    step = tokenizing(tiny, KEY)
    step = step.fit(make_dataset([Field(KEY, "text", "string")])) if fitted else step
    step.save(tmp_path / "saved.json")
    shutil.rmtree(tiny)
    program = f"""
import sys
sys.modules["huggingface_hub"] = None
import refold
recipe = refold.Recipe.load(sys.argv[1])
print(recipe.fingerprint, recipe.apply({{"{KEY}": "go left"}})[0]["{KEY}"].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "saved.json"], text=True)
    assert printed == f"{step.fingerprint} [1, 4, 5, 2]\n"


def test_a_tokenizer_may_be_larger_than_a_recipe_and_is_saved_once(tiny, tmp_path, monkeypatch):
    recipe(*(tokenizing(tiny, key).transforms[0] for key in "ab")).save(tmp_path / "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert len(saved["assets"]) == 1
    monkeypatch.setattr(limits, "RECIPE_BYTES", len(json.dumps(saved["transforms"])) + 50)
    assert refold.Recipe.load(tmp_path / "saved.json").to_dict() == saved


def test_naming_another_tokenizer_in_a_saved_recipe_takes_effect(tiny, merges):
    saved = tokenizing(tiny).to_dict()
    saved["transforms"][0]["tokenize"]["tokenizer"] = str(merges)
    assert refold.Recipe.from_dict(saved) == tokenizing(merges) != tokenizing(tiny)


def test_the_frozen_recipe_still_works():
    step = refold.Recipe.load(Path(__file__).parents[1] / "frozen/tokenize_recipe_v1.json")
    outputs, trace = step.apply({"text": "task: Go left"})
    assert outputs["text"].tolist() == [1, 4, 5, 2, 3]
    assert outputs["clip"].tolist() == [514, 70, 334, 75, 68, 69, 339, 515]
    assert step.invert(outputs, trace) == {"text": "go left", "clip": "go left"}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ({"version": 2}, "needs a newer refold"),
        ({"zlib": "AAAA"}, "damaged"),
        ({"format": "other"}, "damaged"),
        ({"zlib": base64.b64encode(zlib.compress(b" " * 20_000)).decode()}, "past the limit"),
    ],
)
def test_a_damaged_saved_tokenizer_is_refused(tiny, monkeypatch, damage, complaint):
    saved = tokenizing(tiny).to_dict()
    saved["assets"][str(tiny)].update(damage)
    monkeypatch.setattr(limits, "METADATA_BYTES", 10_000)
    with pytest.raises(UsageError, match=complaint):
        refold.Recipe.from_dict(saved)


def test_a_tokenizer_object_is_copied_and_saved():
    given = tokenizers.Tokenizer.from_str(json.dumps(TINY))
    settings = {"pad_token": "[UNK]", "padding_side": "left", "model_max_length": int(1e30)}
    wrapped = tokenizing(SimpleNamespace(backend_tokenizer=given, **settings))
    steps = [tokenizing(given), *([tokenizing(given.compile())] if hasattr(given, "compile") else [])]
    given.add_tokens(["later"])
    for step, short_row in [*((step, [1, 2, 3]) for step in steps), (wrapped, [0, 1, 2])]:
        for same in (step, refold.Recipe.from_dict(step.to_dict()), pickle.loads(pickle.dumps(step))):
            assert same == step
            assert many(same, ["later", ""])[0]["text"].tolist() == [[1, 0, 2], short_row]


def test_threads_share_a_tokenizer_under_different_options(tiny):
    steps = [tokenizing(tiny, max_length=length, padding="max_length") for length in (3, 5)]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda turn: one(steps[turn % 2], "go left"), range(200)))
    assert rows == [[1, 4, 2], [1, 4, 5, 2, 3]] * 100


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"padding": "max_length"}, "Set `max_length`"),
        ({"max_length": 1}, "leave no room"),
        ({"max_length": 2}, "leave no room"),
        ({"pad_token": "<pad>"}, "no token '<pad>'"),
        ({"pad_token": -1}, "no token -1"),
        ({"suffix": [11]}, "no token 11"),
        ({"suffix": " "}, "no token of the suffix"),
    ],
)
def test_bad_options_fail_in_the_plan(tiny, options, complaint):
    with pytest.raises(UsageError, match=rf"step 1 \(tokenize\): .*{complaint}"):
        tokenizing(tiny, KEY, **options).plan(make_dataset().schema)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("missing.json", None, "no tokenizer at"),
        ("", None, "holds no tokenizer.json"),
        ("a.json", b"{", "not a JSON object"),
        ("a.json", b"{}", "it has no model"),
        ("a.json", b'{"model": {"type": "Other"}}', "cannot load this tokenizer"),
        ("a.gz", b"plain", "cannot be read as text"),
        ("a.txt", b"#version\nc a\nx y z\n", "line 3.*no merge of two known symbols"),
        ("a.txt", b"#version\nc a\n", "not CLIP's merge list"),
    ],
)
def test_a_bad_tokenizer_names_the_step_and_the_cause(tmp_path, name, content, complaint):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=complaint) as caught:
        one(tokenizing(tmp_path / name), "go")
    assert "step 1 (tokenize)" in str(caught.value)


def test_something_that_is_no_tokenizer_is_refused():
    with pytest.raises(UsageError, match="expected a name, a path"):
        tokenizing(len)


@pytest.mark.parametrize(
    ("ids", "complaint"), [([4, 11], "id 11 is outside"), ([-100], "id -100"), ([0.5], "integers")]
)
def test_bad_ids_never_decode(tiny, ids, complaint):
    with pytest.raises(DataError, match=f"field 'text'.*{complaint}"):
        decoded(tokenizing(tiny), ids)


def test_broken_utf8_is_named(tiny):
    with pytest.raises(DataError, match="not valid UTF-8"):
        one(tokenizing(tiny), b"go \xff")
