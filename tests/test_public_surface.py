"""Whatever the release offered is still there: tests/frozen/public_surface.json is its record."""

import copy
import json
from pathlib import Path

import pytest

import refold
from refold.transforms.base import LATER_STEPS
from scripts.public_surface import breaks, surface

RELEASED = json.loads((Path(__file__).parent / "frozen" / "public_surface.json").read_text(encoding="utf-8"))


# These presets did not do what their policies do. A recipe that was fitted from one keeps its own steps.
CORRECTED_PRESETS = {
    "gr00t": "a crop of 0.95 of each side in place of 230/256, and colour jitter",
    "openvla": "episodes with no instruction are left out, and the camera is the one that OpenVLA takes",
}


def test_nothing_that_was_released_is_broken():
    found = [line.partition(" had fingerprint ")[0] for line in breaks(RELEASED, surface())]
    assert found == [f"presets: {name}" for name in CORRECTED_PRESETS]


def test_a_users_step_may_have_the_name_of_any_that_the_release_lacked():
    released, today = ({name.partition(" > ")[0] for name in own["steps"]} for own in (RELEASED, surface()))
    assert today - released == LATER_STEPS


@pytest.mark.parametrize(
    ("replacement", "complaint"),
    [
        (lambda self, schema, source=None, *, extra=1: 0, None),
        (lambda self, schema=None, source=None, extra=1: 0, None),
        (lambda self, schema: 0, "source is gone"),
        (lambda self, schema, name=None: 0, "source is gone"),
        (lambda self, schema, extra=1, source=None: 0, "source had position 1, and now has 2"),
        (lambda self, schema, *, source=None: 0, "source had position 1, and now has None"),
        (lambda self, schema, /, source=None: 0, "schema had keyword True"),
        (lambda self, schema, source="first": 0, "source had default null"),
        (lambda self, schema, source: 0, "source is now required"),
        (lambda self, schema, source=None, *, extra: 0, "extra is now required"),
        (property(lambda self: 0), "had is callable, and now has attribute"),
    ],
)
def test_a_method_may_only_gain_optional_parameters(replacement, complaint, monkeypatch):
    monkeypatch.setattr("scripts.public_surface.presets.names", list)  # Loading them all takes a while.
    before = surface()
    monkeypatch.setattr(refold.Recipe, "plan", replacement)
    found = list(breaks(before, surface()))
    assert any(complaint in line for line in found) if complaint else not found


@pytest.mark.parametrize(
    ("section", "name", "entry", "is_break"),
    [
        ("commands", "refold run > -t", None, True),
        ("commands", "refold run > --new", {"required": True}, True),
        ("commands", "refold new > --new", {"required": True}, False),
        ("steps", "resize > fit", {**RELEASED["steps"]["resize > fit"], "takes": ['"pad"']}, True),
        ("steps", "resize > fit", {**RELEASED["steps"]["resize > fit"], "default": '"pad"'}, True),
        ("steps", "resize > new", {"default": "null"}, False),
        ("presets", "pi0", {"fingerprint": "another"}, True),
        ("python", "refold.Transform > override new", {"required": True}, True),
        ("findings", "outlier", None, True),
    ],
)
def test_flags_options_and_presets_may_only_be_added(section, name, entry, is_break):
    today = copy.deepcopy(RELEASED)
    today[section][name] = entry
    if entry is None:
        del today[section][name]
    assert bool(list(breaks(RELEASED, today))) == is_break
