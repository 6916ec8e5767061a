"""The report, as a file in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from refold import Field
from tests.check.planting import FIELDS, STATE, TEXT, sound_episode, write

INSTRUCTION = "</script></template><script>alert('instruction')</script> & <img src=x onerror=alert(1)>"
KEY = 'state</script><script>alert("key")</script>\'><!--'
FRAMES = 21
EPISODES = [
    {**sound_episode(seed, FRAMES), TEXT: [INSTRUCTION] * FRAMES, KEY: [(1, t) for t in range(FRAMES)]}
    for seed in range(9)
]
EPISODES[7][STATE][13, 1] = np.nan


@pytest.fixture(scope="module")
def report(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    fields = [
        field.replace(role="state") if field.key in (STATE, KEY) else field
        for field in [*FIELDS, Field(KEY, shape=(2,))]
    ]
    steps = ["-t", "resize: {size: [8, 8]}", "-t", "normalize: [action]"]
    assert cli("check", write(folder / "source", EPISODES, fields), *steps, "--html", folder / "r.html").status == 1
    return (folder / "r.html").as_uri()


def assert_at(page, episode, frame):
    expect(page.locator("#player")).to_have_attribute("data-frame", str(frame))
    expect(page.locator("#player h2")).to_have_text(f"episode {episode}")
    values = page.locator('[data-key="action"] .dim b')
    expect(values.first).not_to_be_empty()
    assert list(map(float, values.all_inner_texts())) == pytest.approx(EPISODES[episode]["action"][frame], rel=0.01)
    return page.locator(".screen canvas").first.screenshot()


def test_a_finding_opens_its_episode_at_its_frame(page, report):
    page.goto(report)
    expect(page.locator("#extent")).to_contain_text("of 9 episodes")
    page.get_by_role("link", name="episode 7, frame 13").click()
    assert_at(page, 7, 13)
    expect(page.locator(".timeline .mark.error")).to_have_count(1)


def test_mouse_and_keyboard_move_the_picture_and_the_values(page, report):
    page.goto(f"{report}#episode=0")
    pictures = [assert_at(page, 0, 0)]
    page.get_by_role("slider").click()
    pictures.append(assert_at(page, 0, 10))
    for key, frame in (("ArrowRight", 11), ("End", 20), ("Home", 0)):
        page.keyboard.press(key)
        pictures.append(assert_at(page, 0, frame))
    assert len(set(pictures)) == 4
    plot = page.locator(".plot").first
    plot.click(position={"x": plot.bounding_box()["width"] / 4, "y": 20})
    assert_at(page, 0, 5)
    page.get_by_role("button", name="Play").click()
    assert_at(page, 0, 20)


def test_scripts_in_data_appear_as_text(page, report):
    page.goto(report)
    expect(page.locator("#text")).to_contain_text(INSTRUCTION)
    for section in ("finding-list", "numbers", "schema"):
        expect(page.locator(f"#{section}")).to_contain_text(KEY)
    page.goto(f"{report}#episode=0")
    for text in (INSTRUCTION, KEY):
        expect(page.locator("#player")).to_contain_text(text)
    assert page.locator("script").count() == 1


@pytest.mark.parametrize("place", ["view=findings", "view=episodes", "episode=7"])
def test_it_fits_a_phone_and_follows_the_theme(page, report, place):
    reds = []
    for scheme, width in (("light", 1200), ("dark", 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(f"{report}#{place}")
        page.locator("main:visible").wait_for()
        assert page.evaluate(
            "[...document.querySelectorAll('html, nav, main, #player')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        reds.append(int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]))
    assert reds[1] < 50 < 200 < reds[0]
