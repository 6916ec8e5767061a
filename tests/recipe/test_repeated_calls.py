"""A plan is wired once and keeps its constants, which must never show in what a call gives."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refold
from refold import Field
from refold.data.column import Reading
from refold.testing import make_dataset
from refold.transforms.ops import Compute, Computed, StepContext

STEPS = [
    {
        "choose": {
            "cameras": {"front": ["camera"], "wrist": ["hand"]},
            "optional": ["wrist"],
            "keys": {"action": ["action"]},
        }
    },
    {"resize": {"size": 8}},
    {"random_crop": {"size": 4}},
    {"normalize": {"keys": ["action"]}},
]


def fitted():
    dataset = make_dataset([Field("camera", "image", "uint8", (16, 16, 3)), Field("action", shape=(3,))])
    return refold.Recipe.from_dict(STEPS).fit(dataset)


def observation(number):
    return {"camera": np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)}


def test_editing_a_result_does_not_change_the_next():
    recipe = fitted()
    expected, expected_trace = fitted().apply(observation(0))
    inputs, trace = recipe.apply(observation(0))
    for array in (*inputs.values(), *trace.arrays.values()):
        np.asarray(array)[...] = 1
    inputs, trace = recipe.apply(observation(0))
    np.testing.assert_equal(inputs, expected)
    np.testing.assert_equal(trace.arrays, expected_trace.arrays)


def test_calls_of_every_mode_and_size_share_a_recipe_between_threads():
    def call(recipe, number):
        count = 1 + number % 3
        inputs, trace = recipe.apply_batch([observation(number)] * count, training=number % 2 == 1, seed=number)
        return inputs, recipe.invert({"action": np.full((count, 3), number), "front": inputs["front"]}, trace)

    shared = fitted()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(call, [shared] * 12, range(12)))
    np.testing.assert_equal(found, [call(fitted(), number) for number in range(12)])


@pytest.mark.parametrize("seed", [0, 2**32 - 1, 2**32, 2**63 + 5])
def test_a_step_gets_numpys_generator_of_its_name_and_sample(seed):
    draw = Compute(Field("x", dtype="float64"), [], lambda rng: rng.random(), draws="camera")
    column = Computed(draw, [], StepContext("step 1", "draw/1"))
    found = Reading(lambda frame: (seed, 0, frame, 0)).get(column, np.arange(100))
    name = zlib.crc32(b"draw/1/camera")
    assert list(found) == [np.random.default_rng([name, seed, 0, frame, 0]).random() for frame in range(100)]
