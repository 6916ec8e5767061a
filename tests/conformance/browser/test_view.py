"""`refold view`, used as a person would."""

import io
import re
import shlex
import socket

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import refold
from tests.check.planting import STATE, sound_episode, write
from tests.conformance import test_lerobot
from tests.numbered import FRONT, WRIST, number_in, write_numbered
from tests.support import contents, psnr


def at_frame(page, frame):
    expect(page.locator("#player output b")).to_have_text(f"frame {frame}")


def numbers_on_screen(page):
    shots = (Image.open(io.BytesIO(screen.screenshot())) for screen in page.locator(".screen canvas").all())
    return [number_in(np.asarray(shot.convert("RGB"))) for shot in shots]


def row(page, position):
    return page.locator(f'.row[data-position="{position}"]')


def test_a_real_sample_is_curated_and_lerobot_reads_the_result(page, view, cli, samples, tmp_path, monkeypatch):
    source = samples / "data/lerobot/g1_two_files_v30"
    before, dataset = contents(source), refold.open(source)
    page.goto(view(source).address)
    at_frame(page, 0)
    for keys in (["Shift+ArrowRight", "["], ["Shift+ArrowRight"] * 2 + ["]", "s"]):
        for key in keys:
            page.keyboard.press(key)
    expect(page.get_by_role("button", name="Last: 30")).to_be_visible()
    page.get_by_label("Instruction", exact=True).fill('stack: the "red" cup # now')
    page.keyboard.press("Enter")
    expect(row(page, 0)).to_contain_text("reworded")
    page.get_by_label("Select all that are listed").check()
    row(page, 0).get_by_role("checkbox").uncheck()
    page.locator("#batch").get_by_role("button", name="Drop").click()
    expect(page.locator(".row.dropped")).to_have_count(len(dataset) - 1)
    page.get_by_role("link", name=re.compile("^Edits")).click()
    page.locator("#edits").get_by_role("button", name="Undo").click()
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".row.dropped")).to_have_count(0)
    row(page, 2).get_by_role("checkbox").uncheck()
    page.locator("#batch").get_by_role("button", name="Drop").click()
    expect(page.locator(".row.dropped")).to_have_count(len(dataset) - 2)

    monkeypatch.chdir(tmp_path)
    run, link = (shlex.split(line) for line in page.locator(".command code").all_text_contents())
    assert cli(*run[1:]).status == cli(*link[1:]).status == 0
    (answer,) = test_lerobot.ask(
        test_lerobot.NEW,
        [{"call": "read", "folder": tmp_path / run[3], "backend": "torchcodec", "most": 8, "offsets": [0]}],
    )
    frames = [(dataset[0], t) for t in range(10, 31)] + [(dataset[2], t) for t in range(len(dataset[2]))]
    assert answer["length"] == len(frames) == sum(map(len, refold.open(link[3])))
    for index, item in answer["items"].items():
        expected = frames[index][0].frame(frames[index][1])
        assert item["task"] == ('stack: the "red" cup # now' if index < 21 else expected["task"])
        np.testing.assert_array_equal(item["action"], expected["action"])
        least = 35 if index < 21 else np.inf  # Only the episode that was cut is encoded again.
        assert all(psnr(item[key], expected[key]) >= least for key in item if "images" in key)
    assert [bool(episode["episode/success"]) for episode in refold.open(run[3])] == [True, False]
    assert contents(source) == before


@pytest.mark.parametrize("kind", ["long", "av1"])
def test_the_picture_is_the_frame_that_its_number_says(page, view, tmp_path, kind):
    source = write_numbered(
        tmp_path / "data", [70, 130], kind, rollovers={FRONT: [], WRIST: [1]}, fps=30, aligned=False
    )
    page.goto(f"{view(source).address}#split=train&episode=1&frame=97")
    for key, frame in ((None, 97), ("ArrowLeft", 96), ("Shift+ArrowLeft", 86), ("End", 129), ("Home", 0)):
        key and page.keyboard.press(key)
        at_frame(page, frame)
        assert numbers_on_screen(page) == [70 + frame] * 2
    page.keyboard.press(" ")
    expect(page.locator("#player")).to_have_attribute("data-frame", re.compile(r"^[2-9]\d"))
    page.keyboard.press(" ")
    page.wait_for_timeout(700)
    frame = int(page.locator("#player").get_attribute("data-frame"))
    assert numbers_on_screen(page) == [70 + frame] * 2
    page.reload()
    at_frame(page, frame)


def test_with_a_recipe_the_same_frame_is_shown_before_and_after(page, view, tmp_path):
    steps = [
        "trim: {start: 3}",
        f"window: {{keys: [{FRONT}], history: 2, future: 2}}",
        "resize: {size: [32, 48]}",
        "clip: {keys: [action], max: 15}",
    ]
    viewer = view(write_numbered(tmp_path / "data", [20]), *(part for step in steps for part in ("-t", step)))
    page.goto(f"{viewer.address}#episode=0&frame=9")
    at_frame(page, 9)
    assert numbers_on_screen(page) == [9, 9]
    expect(page.locator(".clipping")).to_contain_text("number in 4 frames, by up to 4")
    page.keyboard.press("Home")
    expect(page.locator(".screen").last).to_have_text("The recipe leaves this frame out.")


def test_findings_lead_to_their_frame_and_the_worst_takes_come_first(page, view, tmp_path):
    episodes = [sound_episode(seed, 24 + seed) for seed in range(6)]
    episodes[4][STATE][13, 1] = np.nan
    episodes[2][STATE][5:] = episodes[2][STATE][5]
    page.goto(view(write(tmp_path / "data", episodes)).address)
    page.get_by_role("link", name=re.compile("^Findings")).click()
    page.get_by_role("link", name="episode 4, frame 13").click()
    at_frame(page, 13)
    expect(page.locator(".timeline .mark.error")).to_have_count(1)
    page.locator("#player .finding.error").get_by_role("button", name="Accept").click()
    expect(row(page, 4)).to_contain_text("dropped")
    for order, position in (("Most idle", 2), ("Longest", 5), ("Most findings", 4)):
        page.get_by_label("Sort").select_option(order)
        expect(row(page, position)).to_have_css("top", "0px")
    page.get_by_label("Search").fill("drawer 3")
    expect(page.locator(".row")).to_have_count(1)
    page.locator(".dim").first.click()
    expect(page.locator('[data-key="action"] path')).to_have_count(2)  # The action and the state of one joint.


def test_a_damaged_episode_shows_what_can_be_read(page, view, tmp_path):
    source = write_numbered(tmp_path / "data", [5, 5], rollovers={FRONT: [1], WRIST: []})
    next(source.glob(f"videos/{FRONT}/*/file-001.mp4")).write_bytes(b"nothing")
    page.goto(f"{view(source).address}#episode=1&frame=2")
    at_frame(page, 2)
    assert numbers_on_screen(page) == [7]
    expect(page.locator(".screen p")).to_be_visible()
    expect(page.locator('[data-key="action"] .dim b').first).to_have_text("7")


def test_no_edit_is_lost_to_a_second_tab_or_a_stopped_viewer(page, view, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = f"--port={spare.getsockname()[1]}"
    source = write_numbered(tmp_path / "data", [3] * 4)
    viewer, other = view(source, port), page.context.browser.new_page()
    for tab, episode in ((page, 0), (other, 1)):
        tab.goto(f"{viewer.address}#episode={episode}")
        at_frame(tab, 0)
    for tab in (page, other):
        tab.keyboard.press("d")
    for tab in (page, other):
        expect(tab.locator(".row.dropped")).to_have_count(2)
    viewer.terminate()
    viewer.wait()
    expect(page.get_by_role("alert")).to_contain_text("The viewer has stopped")
    row(page, 3).get_by_role("checkbox").check()
    page.keyboard.press("d")
    expect(page.get_by_role("alert")).to_contain_text("1 edit could not be saved")
    address = view(source, port).address
    # Its new address opens in another tab, which shares the token with this one.
    page.evaluate("token => localStorage.setItem('token', JSON.stringify(token))", address.partition("token=")[2])
    expect(page.locator(".row.dropped")).to_have_count(3)
    expect(page.get_by_role("alert")).to_be_hidden()
