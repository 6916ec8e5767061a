"""The presets against what openpi's own code gave, with stand-ins for its tokenizers."""

import json

import numpy as np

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
