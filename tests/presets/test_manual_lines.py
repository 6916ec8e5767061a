"""Each step that the manual's tables of policies and datasets give can be planned."""

import re
from pathlib import Path

import refold
from refold import Field
from refold.recipe.files import parse_yaml
from refold.testing import make_dataset

PAGE = Path(__file__).parents[2] / "docs" / "action-spaces.md"


def test_the_lines_are_steps_that_fit():
    tables = PAGE.read_text(encoding="utf-8").partition("## The line for each policy")[2]
    lines = re.findall(r"`((?!fields)\w+: \{.*?\})`", tables)
    assert len(lines) > 10
    parts = {"tool": {"span": [0, 6], "pose": "rotvec"}}
    fields = [Field(key, shape=(14,), parts=parts) for key in ("action", "observation/state")]
    dataset = make_dataset([*fields, Field("action/gripper_closedness_action", shape=(1,))])
    for line in lines:
        needs_chunks = line.startswith(("delta", "fast_tokens"))
        steps = [{"window": {"keys": ["action"], "future": 4}}] * needs_chunks + [parse_yaml(line)]
        refold.Recipe.from_dict(steps).fit(dataset).plan(dataset.schema)
