"""A preset fits on data whose keys it has never heard of."""

import numpy as np
import pytest

import refold
from refold.recipe.presets import POLICIES
from tests.own_data import in_memory, take
from tests.presets.stand_ins import NEED_POSES, load


@pytest.mark.parametrize("name", [name for name in POLICIES if name not in NEED_POSES])
def test_a_preset_fits_without_edits(name, tokenizer):
    dataset = in_memory()
    recipe = load(name, tokenizer).fit(dataset)
    batch = next(iter(refold.Loader(dataset, recipe, batch_size=2)))
    assert len(batch["action"]) == 2 and "arm/targets" not in batch


def test_it_normalises_the_field_with_the_role(tokenizer):
    dataset, rows = in_memory(), np.concatenate([take(number)["arm/angles"] for number in range(3)])
    observation = {key: value for key, value in dataset[0].frame(0).items() if key != "arm/targets"}
    inputs, _ = refold.Recipe.load("smolvla", tokenizer=tokenizer).fit(dataset).apply(observation)
    np.testing.assert_allclose(inputs["observation.state"][:3], (rows[0] - rows.mean(0)) / rows.std(0), atol=1e-5)
