import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import refold
from refold.testing import check_transform
from tests.support import contents, recipe

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
JOINTS = ["nose", "left_eye", "right_eye"]


@pytest.fixture
def made(tmp_path):
    """The standard layout, with a polygon, both kinds of run lengths, key points, and an image with nothing."""
    root = tmp_path / "coco"
    for folder in ("annotations", "val2017"):
        (root / folder).mkdir(parents=True)
    images = [
        {"id": 7 + i, "file_name": f"{i}.png", "height": 40, "width": 60 - 10 * i, "license": 1} for i in range(2)
    ]
    for image in images:
        pixels = np.random.default_rng(0).integers(0, 255, (40, image["width"], 3), np.uint8)
        Image.fromarray(pixels).save(root / "val2017" / image["file_name"])
    blob = np.zeros((40, 60), np.uint8, order="F")
    blob[20:30, 40:56] = 1
    runs = {"size": [40, 60], "counts": coco_mask.encode(blob)["counts"].decode()}
    corner = {"size": [40, 60], "counts": [0, 4, 36, 4, 2400 - 44]}
    annotations = [
        {"segmentation": [[10, 4, 30, 4, 10, 24]], "bbox": [10, 4, 20, 20], "area": 200, "iscrowd": 0, "note": "mine"},
        {"segmentation": runs, "bbox": [40, 20, 16, 10], "area": 160, "iscrowd": 0},
        {"segmentation": corner, "bbox": [0, 0, 2, 4], "area": 8, "iscrowd": 1},
    ]
    for number, annotation in enumerate(annotations):
        annotation.update(id=100 - number, image_id=7, category_id=3, keypoints=[0] * 9, num_keypoints=0)
    annotations[0].update(keypoints=[12, 6, 2, 20, 8, 1, 0, 0, 0], num_keypoints=2)
    data = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 3, "name": "face", "keypoints": JOINTS}],
    }
    (root / "annotations/instances_val2017.json").write_text(json.dumps(data))
    return root / "annotations/instances_val2017.json"


def rewritten(source, dest, *steps):
    refold.rewrite(source, dest, recipe(*steps))
    return COCO(dest / source.name)


def assert_boxes_enclose_masks(coco, slack=1):
    for annotation in coco.dataset["annotations"]:
        rows, columns = np.nonzero(coco.annToMask(annotation))
        x, y, width, height = annotation["bbox"]
        assert (columns + 0.5 >= x - slack).all() and (columns + 0.5 <= x + width + slack).all()
        assert (rows + 0.5 >= y - slack).all() and (rows + 0.5 <= y + height + slack).all()
        assert abs(len(rows) - annotation["area"]) <= 0.06 * len(rows) + 12


def test_instances_read_as_pycocotools_reads_them(made):
    coco, dataset = COCO(made), refold.open(made)
    assert dataset.splits == {"val": 2} and dataset.schema["labels"].names[3] == "face"
    full, bare = dataset[0].frame(0), dataset[1].frame(0)
    np.testing.assert_array_equal(full["masks"], [coco.annToMask(a) for a in coco.dataset["annotations"]])
    assert full["boxes"][1].tolist() == [40, 20, 56, 30] and full["crowd"].tolist() == [False, False, True]
    assert [bare[key].shape for key in ("boxes", "masks", "keypoints")] == [(0, 4), (0, 40, 50), (0, 3, 3)]


def test_a_copy_is_the_same_annotations_and_the_same_bytes(made, tmp_path):
    assert rewritten(made, tmp_path / "out").dataset == json.loads(made.read_text())
    assert contents(tmp_path / "out/images") == contents(made.parents[1] / "val2017")


def test_a_flip_mirrors_every_kind_of_annotation_and_swaps_left_and_right(made, tmp_path):
    before, after = COCO(made), rewritten(made, tmp_path / "out", "flip")
    polygon, runs, crowd = after.dataset["annotations"]
    assert polygon["segmentation"] == [[50, 4, 30, 4, 50, 24]] and polygon["bbox"] == [30, 4, 20, 20]
    assert polygon["keypoints"] == [48, 6, 2, 0, 0, 0, 40, 8, 1] and polygon["note"] == "mine"
    assert isinstance(runs["segmentation"]["counts"], str) and isinstance(crowd["segmentation"]["counts"], list)
    for annotation in (runs, crowd):
        np.testing.assert_array_equal(
            after.annToMask(annotation), before.annToMask(before.anns[annotation["id"]])[:, ::-1]
        )


def test_a_crop_cuts_polygons_and_areas_and_drops_what_left_the_frame(made, tmp_path):
    steps = [
        {"crop": {"box": [5, 0, 20, 40], "clip_boxes": True}},
        {"resize": {"size": [80, 30]}},
        {"pad": {"size": 90}},
    ]
    coco = rewritten(made, tmp_path / "out", *steps)
    (kept,) = coco.dataset["annotations"]
    assert (kept["id"], kept["area"], kept["bbox"], kept["num_keypoints"]) == (100, 600, [40, 13, 20, 40], 2)
    assert_boxes_enclose_masks(coco)
    unclipped = rewritten(made, tmp_path / "unclipped", {"crop": {"box": [35, 0, 50, 40]}})
    assert [unclipped.annToMask(a).sum() for a in unclipped.dataset["annotations"]] == [0, 100, 0]


@pytest.mark.parametrize("step", [{"resize": {"size": 32, "fit": "pad"}}, {"rotate": {"degrees": 25}}, "pad"], ids=str)
def test_the_contract_holds_on_instances(made, step):
    check_transform(step, refold.open(made))


def test_a_batch_pads_instances_and_shares_a_canvas(made):
    frames = [episode.frame(0) for episode in refold.open(made)]
    batch, _ = recipe("pad").fit(refold.open(made)).apply_batch(frames)
    assert (batch["image"].shape, batch["masks"].shape) == ((2, 64, 64, 3), (2, 3, 64, 64))
    assert batch["masks_mask"].tolist() == batch["keypoints_mask"].tolist() == [[True] * 3, [False] * 3]


def test_real_instances_resize_open_in_pycocotools_and_invert(cli, samples, tmp_path):
    source = samples / "data/coco/instances.json"
    steps = [{"resize": {"size": 300, "fit": "pad"}}, {"rotate": {"degrees": 90}}]
    coco = rewritten(source, tmp_path / "out", *steps)
    assert_boxes_enclose_masks(coco)
    for image in coco.dataset["images"]:
        assert (
            Image.open(tmp_path / "out/images" / image["file_name"]).size
            == (image["width"], image["height"])
            == (300, 300)
        )
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    original, back = COCO(source), COCO(tmp_path / "back/instances.json")
    assert back.dataset["images"] == original.dataset["images"] and back.anns.keys() == original.anns.keys()
    for number, annotation in original.anns.items():
        np.testing.assert_allclose(back.anns[number]["bbox"], annotation["bbox"], atol=1e-3)
        np.testing.assert_allclose(back.anns[number]["area"], annotation["area"], rtol=1e-3)


def test_real_captions_are_an_episode_each_and_share_their_images(samples, tmp_path):
    source = samples / "data/coco/captions.json"
    data = json.loads(source.read_text())
    assert [episode["caption"][0] for episode in refold.open(source)] == [a["caption"] for a in data["annotations"]]
    refold.rewrite(source, tmp_path / "out", recipe({"resize": {"size": 32}}))
    written = json.loads((tmp_path / "out/captions.json").read_text())
    assert {**written, "images": None} == {**data, "images": None} and len(contents(tmp_path / "out/images")) == 7
    with pytest.raises(refold.UsageError, match="holds captions.json, instances.json"):
        refold.open(source.parent)


def test_instances_convert_to_rlds_and_back(made, tmp_path):
    refold.rewrite(made, tmp_path / "rlds", to="rlds")
    with pytest.raises(refold.UsageError, match="each frame becomes one image"):
        refold.rewrite(tmp_path / "rlds", tmp_path / "back", to="coco")
    refold.rewrite(tmp_path / "rlds", tmp_path / "back", to="coco", allow_loss=True)
    np.testing.assert_equal(refold.open(tmp_path / "back")[0].frame(0), refold.open(made)[0].frame(0))


def test_a_folder_of_images(cli, tmp_path):
    (tmp_path / "in/cats").mkdir(parents=True)
    for name, mode in (("cats/a.JPG", "L"), ("a.png", "RGBA"), ("a.bmp", "RGB")):
        Image.new(mode, (12, 9)).save(tmp_path / "in" / name, "jpeg" if mode == "L" else None)
    (tmp_path / "in/notes.txt").write_text("x")
    result = cli("run", tmp_path / "in", tmp_path / "out", "-t", "resize: {size: 6}", "-t", "encode: {format: jpeg}")
    assert "notes.txt" in result.err
    assert list(contents(tmp_path / "out/images")) == ["a.bmp.jpg", "a.png.jpg", "cats/a.JPG"]
    assert [episode["image"].shape for episode in refold.open(tmp_path / "out")] == [(1, 6, 6, 3)] * 3


def first(group, **changes):
    return lambda data, _: data[group][0].update(changes)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda _, images: (images / "1.png").unlink(), "missing from the dataset: val2017/1.png"),
        (lambda _, images: shutil.rmtree(images), "--read images=FOLDER"),
        (lambda _, images: (images / "0.png").write_bytes(b"x"), "corrupt"),
        (first("images", file_name="../../x.png"), "leaves the dataset's folder"),
        (first("images", height=20, width=30), "is (40, 60), but its annotations were made for (20, 30)"),
        (first("annotations", image_id=99), "annotation 100 is of image 99"),
        (first("annotations", bbox=[1, 2]), "field 'boxes'"),
        (first("annotations", segmentation=[[0, 0, 1e12, 0, 5, 5]]), "far outside"),
        (first("annotations", segmentation={"size": [40, 60], "counts": [9999]}), "a mask is damaged"),
    ],
)
def test_bad_input_gets_one_message(cli, made, tmp_path, damage, complaint):
    data = json.loads(made.read_text())
    damage(data, made.parents[1] / "val2017")
    made.write_text(json.dumps(data))
    result = cli("run", made, tmp_path / "out", "-t", "flip")
    assert result.status == 1 and complaint in result.err, result.err
