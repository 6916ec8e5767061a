import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import refold
from refold import Field
from refold.check.check import Check
from refold.testing import make_dataset
from refold.viewer.preview import preview
from refold.viewer.report import Report
from tests.support import recipe

HOSTILE = "</script><script>alert(1)</script>\udcff\x1b"


def page_of(dataset, folder, *steps):
    report = Report()
    report.write(Check(dataset, recipe(*steps)).run(watcher=report), "source", folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def pictures_in(html):
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in re.findall(r'base64,([^"]+)', html)]


def snapshot_of(page):
    return json.loads(page.split('<template id="data">')[1].split("</template>")[0])["snapshot"]


def section(page, name):
    return page.split(f'<section id="{name}">')[1].split("</section>")[0]


def test_frames_are_shown_before_and_after_and_beside_their_twins(tmp_path):
    red = np.broadcast_to(np.array([200, 30, 30], np.uint8), (3, 20, 30, 3))
    dataset = make_dataset([Field("image", "image", "uint8", (20, 30, 3))], [{"image": red}])
    page = page_of(dataset, tmp_path, {"resize": {"size": [8, 8]}}, {"to_float": {"channels_first": True}})
    before, after = pictures_in(section(page, "frames"))
    assert (before.shape, after.shape) == ((20, 30, 3), (8, 8, 3))
    np.testing.assert_allclose(after[4, 4], [200, 30, 30], atol=4)
    np.testing.assert_allclose(
        [twin[4, 4] for twin in pictures_in(section(page, "colours"))], [[200, 30, 30], [30, 30, 200]], atol=4
    )


def test_boxes_and_masks_are_drawn_where_they_lie():
    fields = [
        Field("image", "image", "uint8", (50, 100, 3)),
        Field("mask", "mask", "uint8", (50, 100), camera="image"),
        Field("boxes", "boxes", shape=(None, 4), camera="image"),
    ]
    mask = np.zeros((50, 100), np.uint8)
    mask[:10, 80:] = 1
    frame = {"image": [np.zeros((50, 100, 3), np.uint8)], "mask": [mask], "boxes": [np.array([[10.0, 20, 30, 40]])]}
    drawn = np.asarray(preview(make_dataset(fields, [frame])[0], "image", 0, 200)[0]).any(axis=2)
    expected = np.zeros((100, 200), bool)
    expected[:20, 160:] = expected[40:81, 20:61] = True
    expected[42:79, 22:59] = False
    np.testing.assert_array_equal(drawn, expected)


def test_histograms_mark_the_bounds_of_normalisation(tmp_path):
    dataset = make_dataset([Field("action", shape=(1,))], [{"action": np.arange(101.0)}])
    page = page_of(
        dataset, tmp_path, {"normalize": {"keys": ["action"], "method": "quantile", "quantiles": [0.1, 0.8]}}
    )
    assert re.findall(r'class="limit" x1="([\d.]+)"', page) == ["10.0", "80.0"]


def test_the_page_stays_under_ten_megabytes_with_many_cameras_of_noise(tmp_path):
    rng = np.random.default_rng(0)
    noise = [rng.integers(0, 2, (320, 320, 3), np.uint8) * 255 for _ in range(2)] * 250
    fields = [Field(f"camera{n}", "image", "uint8", (320, 320, 3)) for n in range(10)]
    fields += [Field(f"{kind}/{n}", shape=(40,)) for kind in ("action", "state") for n in range(4)]
    episodes = [{f.key: noise if f.is_picture else rng.normal(size=(500, 40)) for f in fields} for _ in range(3)]
    page = page_of(make_dataset(fields, episodes), tmp_path, "flip_channels")
    assert len(snapshot_of(page)["episodes"]) == 3
    assert len(page.encode()) < 10_000_000


@pytest.mark.parametrize(
    ("name", "steps", "sections"),
    [
        ("tables/penguins.csv", ["column_codes"], "numbers text schema"),
        ("coco/instances.json", ["random_flip"], "frames colours text schema"),
        ("lerobot/synth_multicam_depth_v30", [], "frames colours numbers text schema"),
        ("rlds-schemas/kitchen_sink", [], "frames colours numbers text schema"),
    ],
)
def test_each_kind_of_dataset_shows_what_applies(samples, tmp_path, name, steps, sections):
    page = page_of(refold.open(samples / "data" / name), tmp_path, *steps)
    assert re.findall(r'<section id="(\w+)"', page) == ["player", *sections.split()]


def test_the_demo_ends_with_a_report(cli, tmp_path):
    assert str(tmp_path / "report.html") in cli("demo", tmp_path).out
    assert "Touch the red ball" in (tmp_path / "report.html").read_text("utf-8")


def test_a_notebook_shows_tables_with_thumbnails():
    dataset = make_dataset()
    plan = recipe({"resize": {"size": [8, 8]}}).plan(dataset.schema)
    assert len(pictures_in(dataset._repr_html_())) == 2 * len(dataset)
    assert [picture.shape for picture in pictures_in(plan.run(dataset[0])._repr_html_())] == [(8, 8, 3)] * 8
    assert all(text in plan._repr_html_() for text in ("step 1 (resize)", "(24, 32, 3)", "(8, 8, 3)"))


def test_a_notebook_shows_data_as_text():
    dataset = make_dataset([Field(HOSTILE, "text", "string")], [{HOSTILE: [HOSTILE]}, {HOSTILE: []}])
    for shown in (dataset, dataset[0], dataset[1], recipe({"lowercase": [HOSTILE[:9] + "*"]}).plan(dataset.schema)):
        html = shown._repr_html_()
        assert b"<script" not in html.encode()
        assert "&lt;script&gt;alert(1)" in html


def test_episodes_with_findings_come_first_and_the_rest_are_counted(tmp_path):
    actions = np.random.default_rng(0).normal(size=(120, 30, 20))
    actions[60:, 7, 19] = np.nan
    page = page_of(make_dataset([Field("action", shape=(20,))], [{"action": own} for own in actions]), tmp_path)
    snapshot = snapshot_of(page)
    assert min(map(int, snapshot["episodes"])) == 60
    assert "holds 40 of 120 episodes, and leaves out 20 that have findings" in snapshot["leftOut"]
    assert (
        len(snapshot["episodes"]["60"]["series"][0]["names"]) == section(page, "numbers").count('class="ticks"') == 20
    )


def test_each_camera_has_its_own_line_for_swapped_colours(tmp_path):
    page = page_of(make_dataset([Field(key, "image", "uint8", (8, 8, 3)) for key in ("top", "wrist")]), tmp_path)
    assert re.findall(r"flip_channels: {keys: \[(\w+)", section(page, "colours")) == ["top", "wrist"]


def test_a_fix_that_would_empty_a_split_says_so(tmp_path):
    splits = {"train": [{"action": np.eye(3)}], "val": [{"action": np.eye(3) * np.nan}]}
    findings = snapshot_of(page_of(make_dataset([Field("action", shape=(3,))], splits), tmp_path))["findings"]
    assert "The fix would leave the split 'val' empty." in findings[0]["message"]
