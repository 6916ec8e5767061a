import numpy as np
import pytest
from PIL import Image, ImageOps

from refold import DataError, UsageError
from tests.support import recipe

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
LOAD = recipe({"load_image": {"keys": "image"}})


def test_to_float():
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    for first, axes in ((False, (0, 1, 2)), (True, (2, 0, 1))):
        step = {"to_float": {"mean": mean.tolist(), "std": std.tolist(), "channels_first": first}}
        found = recipe(step).apply({"image": PIXELS})[0]["image"]
        assert found.dtype == np.float32 and found.flags.c_contiguous
        np.testing.assert_allclose(found, ((PIXELS / 255 - mean) / std).transpose(axes), atol=1e-6)
    ends = recipe({"to_float": {"range": [-1, 1]}}).apply({"image": np.array([[[0], [255]]], np.uint8)})[0]["image"]
    assert ends.ravel().tolist() == [-1, 1]


def test_geometry_knows_where_the_axes_are_once_channels_come_first():
    steps = recipe({"to_float": {"channels_first": True}}, {"pad": {"size": [8, 10], "value": -1}}, "flip")
    found, trace = steps.apply({"image": PIXELS})
    assert found["image"].shape == (3, 8, 10) and (found["image"][:, 0] == -1).all()
    np.testing.assert_array_equal(steps.invert(found, trace)["image"], PIXELS)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("P", "gif"), ("1", "png"), ("CMYK", "jpg"), ("RGB", "jpg")]
)
def test_any_mode_loads_as_rgb(tmp_path, mode, suffix):
    file = tmp_path / f"x.{suffix}"
    Image.fromarray(PIXELS).convert(mode).save(file)
    np.testing.assert_array_equal(LOAD.apply({"image": file})[0]["image"], Image.open(file).convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_the_exif_orientation_is_honoured(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(tmp_path / f"x.{suffix}", exif=exif)
    with (tmp_path / f"x.{suffix}").open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    steps = recipe({"load_image": "image"}, {"pad": {"multiple_of": 1}})
    np.testing.assert_array_equal(steps.apply({"image": str(tmp_path / f"x.{suffix}")})[0]["image"], expected)
    assert expected.shape[0] == (10 if orientation > 4 else 6)


def test_transparency_shows_the_background_and_sixteen_bits_are_scaled(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8)).save(tmp_path / "alpha.png")
    Image.fromarray(np.array([[2570, 65535]], np.uint16)).save(tmp_path / "deep.png")
    batch, _ = LOAD.apply_batch([{"image": tmp_path / name} for name in ("alpha.png", "deep.png")])
    assert batch["image"][:, 0, :, 0].tolist() == [[255, 9], [10, 255]]


def test_a_function_can_change_a_path_before_its_image_is_loaded(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    find = {"map": {"keys": ["image"], "function": lambda name: str(tmp_path / f"{name}.png")}}
    np.testing.assert_array_equal(recipe(find, {"load_image": "image"}).apply({"image": "x"})[0]["image"], PIXELS)


def test_boxes_follow_an_image_that_is_loaded_from_a_path(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    steps = recipe({"load_image": {"keys": "image", "root": str(tmp_path)}}, {"resize": {"size": [3, 5]}})
    assert steps.apply({"image": "x.png", "boxes": [[2, 2, 4, 6]]})[0]["boxes"].tolist() == [[1, 1, 2, 3]]
    (tmp_path / "bad.png").write_bytes((tmp_path / "x.png").read_bytes()[:80])
    for path, complaint in (("y.png", "no file at"), ("../x.png", "leaves"), ("bad.png", "bad.png.*corrupt")):
        with pytest.raises(DataError, match=complaint):
            steps.apply({"image": path})


def test_depth_changes_its_unit_and_keeps_no_reading():
    to_millimetres = recipe({"convert_depth": {"from": "m", "to": "mm"}})
    found = to_millimetres.apply({"depth": np.array([[0, 0.0001, 1.2346, np.nan, np.inf]], "f4")})[0]["depth"]
    assert found.dtype == np.uint16 and found.tolist() == [[0, 1, 1235, 0, 0]]
    with pytest.raises(DataError, match="the depth 70.0 is out of range for uint16"):
        to_millimetres.apply({"depth": np.array([[70.0]])})
    with pytest.raises(UsageError, match="unit of 'depth' is not known"):
        recipe({"convert_depth": {"to": "m"}}).apply({"depth": found})
    every = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    to_metres = recipe({"convert_depth": {"to": "m"}}, fields={"depth": {"unit": "mm"}})
    metres, trace = to_metres.apply({"depth": every})
    np.testing.assert_allclose(metres["depth"], every / 1000, rtol=1e-7)
    np.testing.assert_array_equal(to_metres.invert(metres, trace)["depth"], every)
