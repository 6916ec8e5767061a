"""What libjpeg only warns of is read, and what is damaged is refused."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from refold import DataError, Field
from refold.errors import redirect_warnings
from refold.media.codecs import EncodedImage, decode_image, has_end
from refold.media.photographs import Photograph

FIELD = Field("camera", "image", "uint8", (96, 128, 3), encoding="jpeg")
END = b"\xff\xd9"
LAYOUTS = {"baseline": {}, "progressive": {"progressive": True}, "restarts": {"restart_marker_rows": 1}}


def saved(seed=0, **options):
    coarse = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((128, 96)).save(file, "JPEG", quality=90, **options)
    return file.getvalue()


def junk(count, seed=0):
    return np.random.default_rng(seed).integers(0, 255, count, np.uint8).tobytes()


def before(markers, stray):
    return lambda data: data[:4] + re.sub(b"(?=\xff[" + markers + b"])", lambda _: stray, data[4:])


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body


def zeroed_scan_parameters(data):
    return data.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00")


HARMLESS = {
    "zeros before the end": before(b"\xd9", bytes(32)),
    "junk before the end": before(b"\xd9", junk(40)),
    "junk between headers": before(b"\xdb\xc0\xc2", junk(3)),
    "junk before every marker": before(b"\xc0-\xdd", junk(21)),
    "zeros before every marker": before(b"\xc0-\xdd", bytes(12)),
    "fill bytes": before(b"\xc0-\xdd", b"\xff" * 5),
    "bytes after the end": lambda data: data + junk(100),
    "bytes on both sides of the end": lambda data: data[:-2] + bytes(20) + END + bytes(20),
    "JFIF revision": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3"),
    "Adobe transform": lambda data: data[:2] + segment(0xEE, b"Adobe\0\x64\0\0\0\0\7") + data[20:],
    "colour profile": lambda data: data[:20] + segment(0xE2, b"ICC_PROFILE\0\5\1abc") + data[20:],
    "scan parameters": zeroed_scan_parameters,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("oddity", HARMLESS)
def test_what_libjpeg_only_warns_of_changes_no_pixel(oddity, layout):
    clean = saved(**LAYOUTS[layout])
    odd, pillows = HARMLESS[oddity](clean), np.asarray(Image.open(io.BytesIO(clean)))
    np.testing.assert_array_equal(Image.open(io.BytesIO(odd)), pillows)
    np.testing.assert_array_equal(Photograph(odd, "camera").compute(), pillows)

    pixels = decode_image(memoryview(odd), FIELD)
    np.testing.assert_array_equal(pixels, decode_image(clean, FIELD))
    assert np.abs(pixels - pillows.astype(int)).mean() < 1.5  # TensorFlow's DCT is not Pillow's.
    four_bytes = np.zeros((96, 128, 4), np.uint8)
    EncodedImage(odd, FIELD).rgbx_decoder()(four_bytes)
    np.testing.assert_array_equal(four_bytes[..., :3], pixels)
    assert has_end(odd)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("oddity", HARMLESS)
def test_a_harmless_warning_hides_no_cut(oddity, layout):
    odd = HARMLESS[oddity](saved(**LAYOUTS[layout]))
    cut = odd[: odd.rindex(END) - 300]
    assert not has_end(cut)
    for data in (cut, cut + END):
        with pytest.raises(DataError, match="the JPEG image is corrupt"):
            decode_image(data, FIELD)


def test_stray_bytes_hide_no_missing_restart_interval():
    odd = HARMLESS["zeros before every marker"](saved(**LAYOUTS["restarts"]))
    third, last = odd.rindex(b"\xff\xd2"), odd.rindex(b"\xff\xd4")
    for data in (odd[:last] + END, odd[:third] + odd[last:], odd[: third - 200] + odd[third:]):
        with pytest.raises(DataError, match="the JPEG image is corrupt"):
            decode_image(data, FIELD)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_junk_after_the_last_block_is_read(layout):
    for seed in range(40):
        clean = saved(seed, **LAYOUTS[layout])
        odd = clean[:-2] + junk(1 + 3 * seed, seed) + END
        np.testing.assert_array_equal(decode_image(odd, FIELD), decode_image(clean, FIELD))


def test_blocks_that_damage_leaves_over_are_never_read_in_silence():
    """Where the picture happens to end as an encoder would end it, they cannot be told from stray bytes."""
    outcomes = set()
    for seed in range(50):
        data, said = saved(seed), []
        middle = data.index(b"\x55", len(data) // 2)
        with redirect_warnings(said.append):
            try:
                decode_image(data[:middle] + data[middle - 600 :], FIELD)
                outcomes.add("warning" if said else "silence")
            except DataError:
                outcomes.add("error")
    assert outcomes == {"error", "warning"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("oddity", sorted(set(HARMLESS) - {"junk before the end", "junk before every marker"}))
def test_what_cannot_be_damage_gets_no_warning(oddity):
    assert decode_image(HARMLESS[oddity](saved()), FIELD).shape == FIELD.shape
