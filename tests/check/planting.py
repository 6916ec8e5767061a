"""Sound episodes to plant faults in, and ways to check them and to try the fixes that are offered."""

import json

import numpy as np
import yaml

import refold
from refold import Field
from refold.testing import make_dataset

IMAGE, STATE, TEXT = "observation/image", "observation/state", "language_instruction"
FIELDS = [
    Field(IMAGE, "image", "uint8", (16, 24, 3), "jpeg"),
    Field(STATE, shape=(3,)),
    Field("action", shape=(3,)),
    Field(TEXT, "text", "string"),
    Field("timestamp"),
]


def sound_episode(seed, length=24):
    rng = np.random.default_rng(seed)
    action = rng.uniform(-1, 1, (length, 3))
    return {
        IMAGE: rng.integers(0, 256, (length, 16, 24, 3), np.uint8),
        STATE: action.cumsum(0),
        "action": action,
        TEXT: ["open the top drawer"] * length,
        "timestamp": np.arange(length) / 10,
    }


def sound_splits():
    return {"train": [sound_episode(seed) for seed in range(6)], "val": [sound_episode(6), sound_episode(7)]}


def write(folder, splits, fields=FIELDS):
    refold.rewrite(make_dataset(fields, splits), folder, to="rlds")
    return folder


def findings(cli, source, *flags):
    result = cli("check", source, "--json", *flags)
    found = json.loads(result.out)["findings"]
    assert result.status == any(finding["severity"] == "error" for finding in found)
    return found


def places(found, code):
    return [(f["split"], f["episode"], f["field"], f["frame"]) for f in found if f["code"] == code]


def assert_fixes(cli, source, finding, folder, steps=()):
    """The offered line makes a recipe that runs, and after which the finding no longer warns."""
    recipe = {"prepare": [], "transforms": list(steps)}
    if finding["fix_in"] in recipe:
        recipe[finding["fix_in"]].append(yaml.safe_load(finding["fix"]))
    else:
        recipe["transforms"][int(finding["fix_in"].split()[1]) - 1] = yaml.safe_load(finding["fix"])
    file = folder / "fixed.yaml"
    file.write_text(yaml.safe_dump(recipe))
    same = ("code", "split", "episode", "field")
    left = [f for f in findings(cli, source, "--recipe", file) if all(f[name] == finding[name] for name in same)]
    assert [f for f in left if f["severity"] != "info" or finding["severity"] == "info"] == []
    ran = cli("run", source, folder / "fixed", "--recipe", file, "--overwrite")
    assert ran.status == 0, ran.err
