"""The report in headless Chromium."""

import json
import re
import sys

import pytest

from refold import Field
from scripts.environments import ROOT, run_offline
from tests.check.planting import FIELDS, STATE, TEXT, sound_episode, write

INSTRUCTION = "</script><script>alert('instruction')</script> & <img src=x onerror=alert(1)>"
KEY = 'state</script><script>alert("key")</script>\'><!--'
FRAMES = 21
EPISODES = [
    {**sound_episode(seed, FRAMES), TEXT: [INSTRUCTION] * FRAMES, KEY: [(1, t) for t in range(FRAMES)]}
    for seed in range(2)
]


@pytest.fixture(scope="module")
def seen(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    fields = [*FIELDS, Field(KEY, shape=(2,))]
    fields = [field.replace(role="state") if field.key in (STATE, KEY) else field for field in fields]
    source = write(folder / "source", EPISODES, fields)
    steps = ["-t", "resize: {size: [8, 8]}", "-t", "normalize: [action]"]
    assert cli("check", source, *steps, "--html", folder / "report.html").status == 0
    side = ["-m", "tests.conformance.report_side", folder / "report.html"]
    return json.loads(run_offline(sys.executable, *side, env={"PYTHONPATH": str(ROOT)}))


def test_it_has_no_console_error_and_asks_for_nothing_but_itself(seen):
    assert seen["complaints"] == []
    assert [url.rpartition("/")[2] for url in seen["requests"] if not url.startswith("data:")] == ["report.html"]


@pytest.mark.parametrize(
    ("action", "episode", "frame"),
    [
        ("start", 0, 0),
        ("dragged", 0, 10),
        ("ArrowRight", 0, 11),
        ("End", 0, 20),
        ("Home", 0, 0),
        ("plot clicked", 0, 5),
        ("other episode", 1, 0),
    ],
)
def test_the_slider_moves_the_cursors_and_values_by_mouse_and_keyboard(seen, action, episode, frame):
    state, data = seen[action], EPISODES[episode]
    assert state["label"] == f"frame {frame}"
    assert state["cursors"] == pytest.approx([frame / (FRAMES - 1)] * 3, abs=0.01)
    assert state["values"] == pytest.approx([*data["action"][frame], *data[STATE][frame], 1, frame], rel=0.01)


def test_the_slider_moves_the_picture(seen):
    shown = [seen[action]["pictures"] for action in ("start", "dragged", "ArrowRight", "End", "other episode")]
    assert len({picture for (picture,) in shown}) == 5
    assert seen["Home"]["pictures"] == seen["start"]["pictures"]


def test_scripts_in_data_appear_as_text(seen):
    assert seen["scripts"] == 1
    assert all(INSTRUCTION in seen["texts"][section] for section in ("episodes", "text"))
    assert all(KEY in seen["texts"][section] for section in ("findings", "episodes", "numbers", "schema"))


def test_it_fits_a_phone_and_follows_the_theme(seen):
    assert seen["overflow"] == {"1200": 0, "360": 0}
    light, dark = (int(re.findall(r"\d+", seen["backgrounds"][scheme])[0]) for scheme in ("light", "dark"))
    assert dark < 50 < 200 < light
