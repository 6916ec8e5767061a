import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy.fft import dct, idct

import refold
from refold.errors import DataError, UsageError
from refold.testing import check_transform
from refold.tokens import bpe, fast
from tests.support import recipe

WINDOW = {"window": {"keys": ["action"], "future": 10}}


@pytest.fixture(scope="module")
def vectors(samples):
    return json.loads((samples / "vectors/fast.json").read_text())


@pytest.fixture(scope="module")
def folder(samples):
    return samples / "vectors/fast_tokenizer"


def step(tokenizer=None, **options):
    return {"fast_tokens": {"keys": ["action"], **({"tokenizer": str(tokenizer)} if tokenizer else {}), **options}}


def on_robot(*steps, shape):
    """A recipe that has seen no dataset and no action, with the trace of one observation."""
    served = recipe(*steps, fields={"action": {"shape": list(shape), "dtype": "float64"}})
    return served, served.apply({"state": np.zeros(3)})[1]


def smooth(episodes=3, frames=30, width=4):
    walks = np.random.default_rng(0).normal(0, 0.1, (episodes, frames, width)).cumsum(axis=1)
    return refold.from_episodes([{"action": walk, "state": walk} for walk in np.float32(walks)], fps=10)


def test_ids_and_decoded_chunks_equal_upstreams(vectors, folder):
    for case in vectors["encode"]:
        chunk = np.array(case["chunk"])
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            ids = recipe(step(folder)).apply({"action": chunk})[0]["action"]
        clamped = (np.around(dct(chunk, axis=0, norm="ortho") * 10) < -170).sum()
        assert [f"clamped {clamped} coefficient" in str(each.message) for each in told] == [True] * bool(clamped)
        served, trace = on_robot(step(folder), shape=chunk.shape)
        if "coefficients_float32" in case:  # At an exact tie, either neighbour is right.
            found = np.around(served.invert({"action": ids}, trace)["action"][0] * 10)
            assert ((found == case["coefficients"]) | (found == case["coefficients_float32"])).all()
        else:
            assert ids.tolist() == case["ids"], case["name"]
        np.testing.assert_allclose(served.invert({"action": case["ids"]}, trace)["action"], case["decoded"], atol=1e-8)


def test_malformed_ids_are_refused(vectors, folder):
    served, trace = on_robot(WINDOW, step(folder), shape=[7])
    for case in vectors["malformed"]:
        complaint = "5000 is unknown" if 5000 in case["ids"] else f"spell {case['values']} values"
        with pytest.raises(DataError, match=complaint):
            served.invert({"action": case["ids"]}, trace)
    good = vectors["encode"][0]["ids"]
    for ids, complaint in [([0] * 9, "spell 0"), ([0, *good], "0 is unknown"), ([*good, 199], "part of a value")]:
        with pytest.raises(DataError, match=complaint):
            served.invert({"action": ids}, trace)


def test_ids_go_to_the_end_of_a_text_vocabulary(vectors, folder):
    chunks = {case["name"]: case for case in vectors["encode"]}
    mapped = recipe(step(folder, first_id=1600 - 129, descending=True))
    for case in (case for case in vectors["sequences"] if case["chunk"]):
        outputs, trace = mapped.apply({"action": np.array(chunks[case["chunk"]]["chunk"])})
        assert outputs["action"].tolist() == case["lerobot_action_ids"][4:-2]
        np.testing.assert_allclose(mapped.invert(outputs, trace)["action"], chunks[case["chunk"]]["decoded"], atol=1e-8)
    with pytest.raises(UsageError, match="at least 1023"):
        recipe(step(folder, descending=True)).apply({"action": np.zeros((2, 2))})


def test_fitting_gives_upstreams_vocabulary_and_drops_nothing(vectors, tmp_path):
    (case,) = vectors["fit"]
    chunks = np.array(case["chunks"])
    fitted = recipe(step(vocab_size=256)).fit(refold.from_episodes([{"action": chunks}], fps=10))
    assert fitted.apply({"action": chunks[0]})[0]["action"].tolist() == case["ids_of_first_chunk"]
    ours = fast.fit([fast.coefficients(chunks, 10)], 10, 256)
    model = json.loads(ours.bpe.text)["model"]
    assert ours.min_token == case["min_token"]
    assert [*model["vocab"]][: len(case["vocabulary"])] == case["vocabulary"]
    assert [merge.split(" ") for merge in model["merges"]] == case["merges"]

    rounded = np.zeros(chunks.shape[1:])
    rounded[0, 0] = case["dropped_coefficients"][0]
    chunk = idct(rounded / 10, axis=0, norm="ortho")
    np.testing.assert_allclose(fitted.invert(*fitted.apply({"action": chunk}))["action"], chunk, atol=1e-6)
    (tmp_path / "bpe_tokenizer").mkdir()
    upstreams = bpe.tokenizer_json(case["vocabulary"], model["merges"])
    (tmp_path / "bpe_tokenizer/tokenizer.json").write_text(json.dumps(upstreams))
    (tmp_path / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": case["min_token"]}))
    with pytest.raises(DataError, match="no symbol for the coefficient -20"):
        recipe(step(tmp_path)).apply({"action": chunk})


def test_a_fit_to_a_sample_still_covers_all_the_data(monkeypatch):
    monkeypatch.setattr(fast, "_MOST_TRAINED_ON", 640)
    rounded = np.around(np.random.default_rng(0).normal(0, 20, (500, 32)))
    whole = fast.fit([rounded], 10, 300)
    assert fast.fit(np.array_split(rounded, 7), 10, 300) == whole
    coder = fast.FastCoder(whole)
    assert coder.size <= 300
    restored = [coder.decode(ids.tolist(), 1, 32)[0] for ids in coder.encode(rounded[:, None] / 10)[0]]
    np.testing.assert_allclose(restored, rounded / 10)


def test_a_padded_batch_inverts_with_or_without_its_mask():
    dataset = smooth()
    fitted = recipe(WINDOW, step()).fit(dataset)
    batch, plain = (next(iter(refold.Loader(dataset, each, batch_size=16))) for each in (fitted, recipe(WINDOW)))
    assert not batch["action_mask"].all()
    coefficients = np.around(dct(np.float64(plain["action"]), axis=1, norm="ortho") * 10)
    for keys in (["action"], ["action", "action_mask"]):
        restored = fitted.invert({key: batch[key] for key in keys})["action"]
        np.testing.assert_allclose(restored, idct(coefficients / 10, axis=1, norm="ortho"), atol=1e-6)


def test_a_saved_recipe_needs_no_folder_and_no_code_is_run(vectors, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "fast", copy_function=shutil.copyfile)
    copy.chmod(0o755)
    (copy / "processing_action_tokenizer.py").write_text("raise SystemExit")
    recipe(step(copy)).save(tmp_path / "recipe.json")
    shutil.rmtree(copy)
    case = vectors["encode"][0]
    outputs, _ = refold.Recipe.load(tmp_path / "recipe.json").apply({"action": np.array(case["chunk"])})
    assert outputs["action"].tolist() == case["ids"]


def test_contract(folder):
    check_transform(step(), after=[WINDOW])
    check_transform(step(folder), after=[WINDOW])


def test_what_cannot_be_coded_is_refused(folder, tmp_path):
    with pytest.raises(UsageError, match="Put a window before it"):
        recipe(step()).fit(smooth())
    with pytest.raises(UsageError, match="raise `vocab_size`"):
        recipe(WINDOW, step(scale=1000)).fit(smooth())
    with pytest.raises(UsageError, match=r"no processor_config\.json"):
        recipe(WINDOW, step(tmp_path)).fit(smooth())
    for value, complaint in [(np.nan, "dimension 0 is nan"), (1e9, "no symbol")]:
        with pytest.raises(DataError, match=complaint):
            recipe(step(folder)).apply({"action": np.full((1, 2), value)})
    unknown = recipe(WINDOW, step(folder))
    with pytest.raises(UsageError, match="is not known"):
        unknown.invert({"action": [351, 354]}, unknown.apply({"state": np.zeros(3)})[1])


def test_fit_and_check_report_the_error_in_the_robots_units(cli, tmp_path):
    actions = [episode["action"] * 100 for episode in smooth()]
    refold.rewrite(refold.from_episodes([{"action": each} for each in actions], fps=10), tmp_path / "data", to="rlds")
    recipe({"normalize": {"keys": ["action"]}}, WINDOW, step()).save(tmp_path / "recipe.json")
    fitted = cli("fit", tmp_path / "data", "--recipe", tmp_path / "recipe.json", "--out", tmp_path / "fitted.json")
    mean, deviation = np.concatenate(actions).mean(0), np.concatenate(actions).std(0)
    chunks = np.concatenate([each[np.minimum(np.arange(30)[:, None] + np.arange(10), 29)] for each in actions])
    coefficients = np.around(dct((chunks - mean) / deviation, axis=1, norm="ortho") * 10)
    worst = np.abs(idct(coefficients / 10, axis=1, norm="ortho") * deviation + mean - chunks).max()
    assert f"{worst:.3g}" in fitted.out
    assert f"at most {worst:.3g}" in cli("check", tmp_path / "data", "--recipe", tmp_path / "fitted.json").out


def test_check_counts_all_clamped_coefficients(cli, folder, tmp_path):
    episodes = [{"action": np.full((frames, 2), [-9, 0], np.float32)} for frames in (4, 3)]
    refold.rewrite(refold.from_episodes(episodes, fps=10), tmp_path / "data", to="rlds")
    recipe(WINDOW, step(folder)).save(tmp_path / "recipe.json")
    report = cli("check", tmp_path / "data", "--recipe", tmp_path / "recipe.json").out
    assert "clamps 7 coefficients in all" in report and "so far" not in report


def test_a_tokenizer_that_version_1_fitted_gives_the_same_ids():
    frozen = refold.Recipe.load(Path(__file__).parents[1] / "frozen/fast_tokens_v1.json")
    outputs, _ = frozen.apply({"action": np.float32([[0.5, -0.5], [0.25, 0], [0, 0], [0, 0.1]])})
    assert outputs["action"].tolist() == [29, 23, 29, 21, 26, 23, 41]
