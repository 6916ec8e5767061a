"""The colours of tagged video, against the standards' own arithmetic."""

import av
import numpy as np
import pytest

import refold
from tests.numbered import SIZE, write_numbered

# FFmpeg's number for each colour space, and its weights of red and blue.
SPACES = {
    "untagged": (2, 0.299, 0.114),
    "bt601": (6, 0.299, 0.114),
    "bt709": (1, 0.2126, 0.0722),
    "bt2020": (9, 0.2627, 0.0593),
}
# VP9 tells the full range by a tag and not by its pixel format. MPEG-4 leaves all tags to the container.
OTHER_CODECS = [("bt709", "libvpx-vp9"), ("bt601", "libvpx-vp9"), ("bt709", "mpeg4")]
COLOURS = np.array([(220, 30, 30), (30, 220, 30), (30, 30, 220), (235, 235, 235)])


def codes_of(colour, space, is_full):
    (red, green, blue), (_, of_red, of_blue) = colour / 255, SPACES[space]
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    chroma = np.array([(blue - luma) / (1 - of_blue), (red - luma) / (1 - of_red)]) / 2
    return np.rint([255 * luma, *(128 + 255 * chroma)] if is_full else [16 + 219 * luma, *(128 + 224 * chroma)])


def write_video(path, fps, codec, space, is_full):
    with av.open(str(path), "w", options={"movflags": "write_colr"} if codec == "mpeg4" else {}) as container:
        stream = container.add_stream(codec, fps, {"qmax": "2"} if codec == "mpeg4" else {"crf": "1"})
        stream.height, stream.width = SIZE
        stream.codec_context.colorspace, stream.codec_context.color_range = SPACES[space][0], 2 if is_full else 1
        for colour in COLOURS:
            frame = av.VideoFrame(SIZE[1], SIZE[0], "yuv420p")
            for plane, code in zip(frame.planes, codes_of(colour, space, is_full), strict=True):
                plane.update(bytes([int(code)]) * plane.buffer_size)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def assert_colours(folder, within):
    dataset = refold.open(folder)
    (key,) = (key for key, field in dataset.schema.items() if field.kind == "image")
    np.testing.assert_allclose(np.asarray(dataset[0][key]).mean(axis=(1, 2)), COLOURS, atol=within)


@pytest.mark.parametrize("is_full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize(("space", "codec"), [*((space, "libx264") for space in SPACES), *OTHER_CODECS])
def test_video_is_decoded_and_encoded_again_in_its_own_colours(tmp_path, space, codec, is_full):
    source = tmp_path / "source"
    write_numbered(source, [len(COLOURS)], version="v2.1")
    (video,) = source.rglob("*.mp4")
    write_video(video, int(refold.open(source).schema.fps), codec, space, is_full)
    assert_colours(source, within=3)

    refold.rewrite(source, tmp_path / "out", refold.Recipe.from_dict([{"encode": {"format": "h264", "crf": 1}}]))
    assert_colours(tmp_path / "out", within=6)
