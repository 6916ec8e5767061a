"""The presets against what openpi's own code gave, with stand-ins for its tokenizers."""

import json

import numpy as np
import pytest

import refold
from refold.recipe import presets
from refold.recipe.files import parse_yaml


def steps_of(name, vectors, without=(), **changes):
    """The preset's steps. `changes` has more options for some, by their names."""
    steps = [
        next(iter(step.items())) for step in parse_yaml(presets.text(name, vectors / "text_tokenizer"))["transforms"]
    ]
    return [{name: {**options, **changes.get(name, {})}} for name, options in steps if name not in without]


def test_pi05(samples):
    vectors = samples / "vectors"
    for case in json.loads((vectors / "pi05.json").read_text())["cases"]:
        without = [] if case["q01"] else ["normalize"]
        without += [] if case["discrete_state"] else ["copy", "discretize", "template", "drop"]
        bounds = {"q01": case["q01"], "q99": case["q99"]}
        changes = {
            "normalize": {"statistics": {"state": bounds, "action": bounds}},
            "tokenize": {"max_length": case["max_len"], "suffix": None if case["discrete_state"] else "\n"},
        }
        recipe = refold.Recipe.from_dict(steps_of("pi05", vectors, without, **changes))
        observation = {"image": np.zeros((8, 8, 3), np.uint8), "state": np.float32(case["state"]), "task": case["task"]}
        inputs, _ = recipe.apply(observation)
        assert inputs["task"].tolist() == case["ids"], case["name"]
        assert inputs["task_mask"].tolist() == case["mask"], case["name"]
        np.testing.assert_allclose(inputs["state"], case["padded_state"], rtol=1e-7, err_msg=case["name"])

        if case["lerobot_prompt"]:
            changes["normalize"] |= {"epsilon": 1e-8, "constant": "epsilon", "dtype": None}
            # LeRobot holds its statistics in float32, and divides in it.
            if case["q01"]:
                narrow = {name: np.float32(values) for name, values in bounds.items()}
                changes["normalize"]["statistics"] = {"state": narrow, "action": narrow}
            recipe = refold.Recipe.from_dict(steps_of("pi05", vectors, [*without, "tokenize"], **changes))
            inputs, _ = recipe.apply(observation)
            assert inputs["task"] == case["lerobot_prompt"], case["name"]
            state = inputs["state"][: len(case["state"])]
            np.testing.assert_allclose(state, case["lerobot_state"], rtol=1e-6, atol=1e-6, err_msg=case["name"])


def test_pi0_fast(samples):
    vectors = samples / "vectors"
    recorded = json.loads((vectors / "fast.json").read_text())
    chunks = {case["name"]: np.float32(case["chunk"]) for case in recorded["encode"]}
    for case in recorded["sequences"]:
        changes = dict.fromkeys(["tokenize", "answer_tokens"], {"max_length": case["max_len"]})  # noqa: RUF024
        changes["fast_tokens"] = {"tokenizer": vectors / "fast_tokenizer"}
        chunk = chunks[case["chunk"] or "single arm"]
        steps = steps_of("pi0-fast", vectors, ["window", "delta", "normalize"], **changes)
        recipe = refold.Recipe.from_dict({"fields": {"action": {"shape": chunk.shape}}, "transforms": steps})
        observation = {"image": np.zeros((8, 8, 3), np.uint8), "state": np.float64(case["state"]), "task": case["task"]}
        inputs, trace = recipe.apply({**observation, "action": chunk} if case["chunk"] else observation)
        key = "sequence" if case["chunk"] else "task"
        assert (inputs[key].tolist(), inputs[f"{key}_mask"].tolist()) == (case["ids"], case["mask"]), case["name"]
        if case["chunk"]:
            assert inputs["sequence_loss_mask"].tolist() == case["loss_mask"] == case["ar_mask"], case["name"]
        if np.any(case["extracted"]):
            np.testing.assert_allclose(
                recipe.invert({"action": case["ids"]}, trace)["action"], case["extracted"], atol=1e-6
            )
            continue
        # openpi gives zeros here, which become the middle of the robot's range.
        with pytest.raises(refold.DataError, match="does not end" if case["chunk"] else "lacks the ids that open"):
            recipe.invert({"action": case["ids"]}, trace)
        if case["chunk"]:
            with pytest.warns(refold.RefoldWarning, match="an answer that is cut short"):
                recipe.apply({**observation, "action": chunk})
