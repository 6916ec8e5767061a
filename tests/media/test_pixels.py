import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from refold import DataError, Field
from refold.data.values import resolve
from refold.media import resample as resampling
from refold.media.codecs import EncodedImage, decode_image, encode_image, encode_images
from refold.media.resample import Box, Filter, resample
from refold.media.warp import Fill, Warp, resolve_as_rgbx, resolve_together, warp_picture
from tests.support import psnr

PILLOW = {"lanczos3": Image.LANCZOS, "bicubic": Image.BICUBIC, "bilinear": Image.BILINEAR}
SIDES = st.integers(1, 40)
BLACK = Fill()


def texture(height, width, channels=3):
    """Detail at every scale, away from the limits where the order of clipping would matter."""
    return np.random.default_rng(0).integers(60, 200, (height, width, channels), np.uint8)


@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from(list(PILLOW)), st.floats(0, 0.4))
def test_every_path_matches_pillows_floats(before, after, interpolation, inset):
    image = texture(*before, 1)
    box = Box(*(float(np.float32(x)) for x in (inset * before[1], 0, before[1], before[0] * (1 - inset))))
    expected = np.asarray(Image.fromarray(image[..., 0].astype("f4")).resize(after[::-1], PILLOW[interpolation], box))
    for dtype, tolerance in (("uint8", 1.5), ("uint16", 0.51), ("float32", 0.01), ("float64", 0.01)):
        found = resample(image.astype(dtype), box, after, Filter(interpolation))
        assert found.dtype == dtype
        np.testing.assert_allclose(found[..., 0], expected, atol=tolerance, err_msg=dtype)


@pytest.mark.parametrize("interpolation", ["lanczos3", "bicubic", "bilinear", "area"])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("size", [(31, 50), (130, 170)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_backends_agree(interpolation, antialias, size, channels):
    arguments = (texture(96, 128, channels), Box(0, 0, 128, 96), size, Filter(interpolation, antialias))
    exact = resampling.resample_with_numpy(arguments[0].astype(float), *arguments[1:])
    on_arm = resampling.resample_without_cykooz(*arguments)
    assert (on_arm is not None) == (antialias and channels != 4)
    for found in (resample(*arguments), on_arm):
        assert found is None or psnr(found, exact) > 50


def test_without_antialiasing_bilinear_takes_the_two_nearest_pixels():
    row = np.array([0, 10, 30, 200, 200, 50, 70, 200], np.uint8).reshape(1, 8, 1)
    assert resample(row, Box(0, 0, 8, 1), (1, 2), Filter("bilinear", antialias=False)).ravel().tolist() == [20, 60]


def test_nearest_takes_the_pixel_under_each_centre():
    row = np.arange(9).reshape(1, 9, 1)
    assert resample(row, Box(0, 0, 9, 1), (1, 3), Filter("nearest")).ravel().tolist() == [1, 4, 7]


def test_a_nan_spreads_no_further_than_the_filter_reaches():
    row = np.ones((1, 16, 1))
    row[0, 8] = np.nan
    assert np.isnan(resample(row, Box(0, 0, 16, 1), (1, 16), Filter("bilinear"))).sum() == 1


def awaiting(stored, before, warp, how, fill=BLACK):
    field = Field("x", "image", "uint8", (*before, 3), "jpeg")
    return [warp_picture(EncodedImage(data, field, t), warp, how, fill, fuse=True) for t, data in enumerate(stored)]


@given(
    st.tuples(SIDES, SIDES),
    st.tuples(SIDES, SIDES),
    st.sampled_from([*PILLOW, "area", "nearest"]),
    st.booleans(),
    st.sampled_from([(0, 0, 1, 1), (0.25, 0, 1, 1), (0, 0.5, 1, 1), (0.1, 0.3, 0.8, 0.7), (1, 0, 0, 1)]),
    st.sampled_from(["RGB", "L"]),
    st.sampled_from([None, BLACK, Fill(value=114), Fill(value=(1, 20, 255)), Fill("replicate")]),
)
def test_jpegs_resampled_together_come_out_as_each_alone(before, after, interpolation, antialias, shares, mode, fill):
    saturated = np.random.default_rng(0).integers(0, 2, (3, *before, 3), np.uint8) * 255
    stored = [saved(Image.fromarray(pixels).convert(mode), "JPEG") for pixels in saturated]
    source, target = Box(*(np.array(shares) * (before[::-1] * 2)).tolist()), None
    if fill:
        after, target = (after[0] + 5, after[1] + 3), Box(1, 3, after[1] + 1, after[0] + 3)
    warp = Warp.placing(before, after, source, target)
    arguments = (stored, before, warp, Filter(interpolation, antialias), fill or BLACK)
    field = Field("x", "image", "uint8", (*after, 3), "jpeg")
    assert encode_images(awaiting(*arguments), field) == [encode_image(one, field) for one in awaiting(*arguments)]
    together = awaiting(*arguments)
    resolve_together([*together, together[0], None])
    np.testing.assert_array_equal(list(map(resolve, together)), list(map(resolve, awaiting(*arguments))))


@pytest.mark.skipif(not resampling.can_resample_rgbx(Filter()), reason="needs cykooz.resizer and a Pillow that it fits")
def test_jpegs_go_together_unless_one_is_something_else():
    jpeg, png = (saved(Image.fromarray(texture(20, 30)), name) for name in ("JPEG", "PNG"))
    arguments = ((20, 30), Warp.placing((20, 30), (8, 9)), Filter())
    assert resolve_as_rgbx(awaiting([jpeg, jpeg], *arguments)).shape == (2, 8, 9, 4)
    letterbox = Warp.placing((20, 30), (9, 9), target=Box(0, 1, 9, 7))
    assert resolve_as_rgbx(awaiting([jpeg, jpeg], (20, 30), letterbox, Filter())).shape == (2, 9, 9, 4)
    assert resolve_as_rgbx(awaiting([jpeg, png], *arguments)) is None
    assert resolve_as_rgbx([*awaiting([jpeg], *arguments), None]) is None
    with pytest.raises(DataError, match="field 'x', frame 1: the JPEG image is corrupt"):
        resolve_as_rgbx(awaiting([jpeg, jpeg[:-200]], *arguments))


def saved(image, file_format):
    file = io.BytesIO()
    image.save(file, file_format)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
@pytest.mark.parametrize("file_format", ["png", "tiff"])
def test_any_lossless_image_decodes_to_the_declared_channels(mode, file_format):
    image = Image.fromarray(texture(5, 6)).convert(mode)
    found = decode_image(saved(image, file_format), Field("x", "image", "uint8", (5, 6, 3), "jpeg"))
    np.testing.assert_array_equal(found, image.convert("RGB"))


def test_float_depth_is_stored_as_its_bytes_in_rgba():
    depth = np.array([[[0.0], [1.5]], [[np.nan], [1e-40]]], np.float32)
    data = encode_image(depth, Field("depth", "depth", "float32", (2, 2, 1), "png"))
    assert Image.open(io.BytesIO(data)).tobytes() == depth.tobytes()


def test_sixteen_bits_are_never_cut_to_eight():
    data = saved(Image.fromarray(np.full((2, 2), 2000, np.uint16)), "png")
    assert decode_image(data, Field("x", "depth", "uint16", (2, 2, 1))).max() == 2000
    with pytest.raises(DataError, match="uint16"):
        decode_image(data, Field("x", "depth", "uint8", (2, 2, 1)))
