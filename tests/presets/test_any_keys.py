"""A preset finds its inputs by their roles, on a dataset whose keys no format knows."""

import numpy as np
import pytest

import refold
from refold import Field
from refold.recipe.presets import POLICIES
from refold.testing import make_dataset
from tests.presets.stand_ins import NEED_POSES, load, recordings

pytestmark = pytest.mark.filterwarnings("ignore::refold.RefoldWarning")


@pytest.mark.parametrize("name", POLICIES)
def test_a_preset_needs_no_edits(name, tokenizer):
    def dataset_of(camera, state, action, text):
        vectors = [Field(state, shape=(7,), role="state"), Field(action, shape=(7,), role="action")]
        fields = [
            Field(camera, "image", "uint8", (8, 8, 3)),
            *vectors,
            Field(text, "text", "string", role="instruction"),
        ]
        return make_dataset(fields, [dict(zip((camera, state, action, text), columns, strict=True))])

    rng = np.random.default_rng(0)
    columns = [rng.integers(0, 256, (16, 8, 8, 3), np.uint8), *rng.random((2, 16, 7), np.float32), ["go"] * 16]

    results = []
    for keys in [("cams/top", "joints", "cmd", "goal_text"), ("cams/top", "observation/state", "action", "task")]:
        dataset = dataset_of(*keys)
        fitted = refold.Recipe.from_dict(load(name, tokenizer, keys[1:3]).fit(dataset).to_dict())
        batch = next(iter(refold.Loader(dataset, fitted, batch_size=1, shuffle=False)))
        observation = dataset[0].frame(0)
        del observation[keys[2]]
        inputs, trace = fitted.stream()(observation)
        results.append([inputs, batch["action"], fitted.invert({"action": batch["action"][0]}, trace)[keys[2]]])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("name", NEED_POSES)
def test_a_pose_is_never_guessed(name, tokenizer):
    with pytest.raises(refold.UsageError, match="fields: {observation/state: {parts: "):
        load(name, tokenizer, ["action"]).fit(recordings([(8, 8)]))
    with pytest.raises(refold.UsageError, match=r"fields: {action: {parts: {tool: {span: \[START, STOP\], pose: FORM"):
        refold.Recipe.load(name).fit(recordings([(8, 8)]))
