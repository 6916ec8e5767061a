"""Pictures in each encoding, video, and channels that are not ROS's."""

import json
import struct
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, type_pb2
from mcap.writer import CompressionType, Writer

import refold
from refold import RefoldWarning
from refold.formats.bags.reader import _camera_of
from tests.numbered import SIZE, draw, number_in, packets_in
from tests.recorded import MS, START, Bag, encoded
from tests.support import recipe

COLOUR = np.array([200, 90, 30], np.uint8)
FLAT = np.tile(COLOUR, (8, 12, 1))
Y, U, V = 116, 85, 181  # That colour, by BT.601.
DEPTH = (np.arange(96).reshape(8, 12) * 300).astype(np.uint16)


def only_picture(tmp_path, add, kind="mcap"):
    with Bag(tmp_path / "take", kind) as bag:
        add(bag)
    (episode,) = refold.open(bag.path, topics=["/cam"], fps=10)
    return episode["cam"][0], episode.schema["cam"]


def mosaic(pattern):
    return np.tile(np.array([COLOUR["rgb".index(letter)] for letter in pattern]).reshape(2, 2), (4, 6))


RAW = {
    "rgb8": FLAT,
    "bgr8": FLAT[..., ::-1],
    "yuv422": np.tile(np.uint8([U, Y, V, Y]), (8, 6)),
    "yuv422_yuy2": np.tile(np.uint8([Y, U, Y, V]), (8, 6)),
    "nv21": np.vstack([np.full((8, 12), Y, np.uint8), np.tile(np.uint8([V, U]), (4, 6))]),
    **{f"bayer_{pattern}8": mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}


@pytest.mark.parametrize("encoding", RAW)
def test_raw_colour_becomes_rgb(tmp_path, encoding):
    pixels, _ = only_picture(tmp_path, lambda bag: bag.image(START, RAW[encoding], encoding, "/cam", (8, 12), 4))
    np.testing.assert_allclose(pixels, FLAT, atol=3 if "yuv" in encoding or "nv" in encoding else 0)


@pytest.mark.parametrize(
    ("stored", "encoding", "unit"),
    [(DEPTH, "16UC1", "mm"), (DEPTH.astype(">u2"), "16UC1", "mm"), (DEPTH.astype(np.float32), "32FC1", "m")],
)
def test_raw_depth_has_its_unit(tmp_path, stored, encoding, unit):
    pixels, field = only_picture(tmp_path, lambda bag: bag.image(START, stored, encoding, "/cam"), "bag")
    assert (field.kind, field.unit, pixels.tolist()) == ("depth", unit, DEPTH.tolist())


def rvl(values):
    """Wilson's coding, with each pixel as a run of its own."""
    nibbles, previous = [], 0
    for value in values.ravel().tolist():
        step, previous = value - previous, value or previous
        for number in (0, 1, step << 1 ^ step >> 31) if value else (1, 0):
            while number > 7:
                nibbles.append(number & 7 | 8)
                number >>= 3
            nibbles.append(number)
    digits = "".join(f"{nibble:x}" for nibble in nibbles) + "0" * (-len(nibbles) % 8)
    return struct.pack("<II", *values.shape[::-1]) + np.frombuffer(bytes.fromhex(digits), ">u4").astype("<u4").tobytes()


@pytest.mark.parametrize(
    "format", ["16UC1; compressedDepth png", "16UC1; compressedDepth rvl", "32FC1; compressedDepth"]
)
def test_compressed_depth(tmp_path, format):
    stored = DEPTH[::-1].copy()
    data = struct.pack("<iff", 0, 1000, -2) + (rvl(stored) if "rvl" in format else encoded(stored, "PNG"))
    pixels, _ = only_picture(tmp_path, lambda bag: bag.compressed(START, data, format, "/cam"))
    expected = np.where(stored > 0, 1000 / (stored + 2.0), np.nan) if "32F" in format else stored
    np.testing.assert_allclose(pixels, expected, rtol=1e-6)


@pytest.mark.parametrize("format", ["jpeg", "rgb8; jpeg compressed bgr8", "bgr8; png compressed bgr8"])
def test_a_compressed_picture_is_not_swapped(tmp_path, format):
    data = encoded(FLAT, "PNG" if "png" in format else "JPEG")
    np.testing.assert_allclose(
        only_picture(tmp_path, lambda b: b.compressed(START, data, format, "/cam"))[0], FLAT, atol=3
    )


@pytest.mark.parametrize("kind", ["mcap", "bag"])
def test_camera_info_follows_its_picture(tmp_path, kind):
    with Bag(tmp_path / "take", kind) as bag:
        values = {
            "d": np.zeros(5),
            "k": np.array([10.0, 0, 6, 0, 10, 4, 0, 0, 1]),
            "r": np.eye(3).ravel(),
            "p": np.zeros(12),
        }
        values = {name.upper() if bag.is_ros1 else name: own for name, own in values.items()}
        values["roi"] = bag.make(
            "sensor_msgs/RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False
        )
        values |= {"height": 8, "width": 12, "distortion_model": "plumb_bob", "binning_x": 0, "binning_y": 0}
        bag.add("/cam/camera_info", START, bag.make("sensor_msgs/CameraInfo", START - 2000_000 * MS, **values))
        for now in (0, 100):
            bag.image(START + now * MS, FLAT)
    dataset = refold.open(bag.path, topics=["/cam/image_raw", "/cam/camera_info"], fps=10)
    resized = recipe({"resize": {"size": [16, 24]}}).plan(dataset.schema).run(dataset[0])
    assert resized[f"cam/camera_info/{'K' if bag.is_ros1 else 'k'}"][:, 0, 0].tolist() == [20, 20]


@contextmanager
def mcap_file(path, **options):
    with path.open("wb") as file:
        writer = Writer(file, **options)
        writer.start()
        yield writer
        writer.finish()


@pytest.mark.parametrize("options", [{"compression": CompressionType.LZ4}, {"use_chunking": False}])
def test_json_and_protobuf_channels_and_the_task_in_the_metadata(tmp_path, options):
    files = descriptor_pb2.FileDescriptorSet()
    for file in (*type_pb2.DESCRIPTOR.dependencies, type_pb2.DESCRIPTOR):
        file.CopyToProto(files.file.add())
    with mcap_file(tmp_path / "take.mcap", **options) as writer:
        schema = writer.register_schema("google.protobuf.EnumValue", "protobuf", files.SerializeToString())
        binary, text = writer.register_channel("/mode", "protobuf", schema), writer.register_channel("/arm", "json", 0)
        writer.add_metadata("episode", {"task": "wipe the table"})
        for t in range(3):
            time = START + t * 100 * MS
            writer.add_message(binary, time, type_pb2.EnumValue(name="run", number=t).SerializeToString(), time)
            writer.add_message(text, time, json.dumps({"q": [t, t / 2], "grip": {"width": t or 0.5}}).encode(), time)
    (episode,) = refold.open(tmp_path / "take.mcap", topics=["/mode", "/arm"], fps=10)
    assert (episode["mode/number"].tolist(), episode["arm/grip/width"].tolist()) == ([0, 1, 2], [0.5, 1, 2])
    assert episode["arm/q"].tolist() == [[0, 0], [1, 0.5], [2, 1]]
    assert episode[episode.schema.with_role("instruction")[0].key] == "wipe the table"


def video_packets(codec, options, count):
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base, encoder.options = (
        *SIZE,
        "yuv420p",
        Fraction(1, 10),
        options,
    )
    frames = [av.VideoFrame.from_ndarray(draw(number), "rgb24") for number in range(count)]
    for number, frame in enumerate(frames):
        frame.pts = number
    return [bytes(packet) for frame in (*frames, None) for packet in encoder.encode(frame)]


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("h264", "libx264", {"x264-params": "keyint=5:bframes=0:scenecut=0"}),
        ("h265", "libx265", {"x265-params": "keyint=5:bframes=0:scenecut=0:open-gop=0:log-level=none:pools=none"}),
    ],
)
def test_video_starts_at_its_first_key_frame_and_its_packets_are_copied(tmp_path, format, codec, options):
    packets = video_packets(codec, options, 20)
    with Bag(tmp_path / "take") as bag:
        for number, packet in list(enumerate(packets))[3:]:
            bag.compressed(START + number * 100 * MS, packet, format, "/cam")
            bag.joints(START + number * 100 * MS, {"number": number})
    topics = ["/cam", "/joint_states"]
    with pytest.warns(RefoldWarning, match="2 frames of /cam come before its first key frame"):
        dataset = refold.open(bag.path, topics=topics, fps=10)
    assert [number_in(own) for own in refold.open(bag.path, topics=topics, fps=2.5)[0]["cam"]] == [5, 9, 13, 17]
    refold.rewrite(dataset, tmp_path / "out", to="lerobot")
    (episode,) = refold.open(tmp_path / "out")
    assert (
        [number_in(own) for own in episode["observation.images.cam"]]
        == episode["observation.state"].ravel().tolist()
        == [*range(5, 20)]
    )
    assert [packet[-8:] for packet in packets_in(tmp_path / "out")] == [packet[-8:] for packet in packets[5:]]


@pytest.mark.parametrize(
    ("info", "pictures", "camera"),
    [
        ("right_info", ["left", "right"], "right"),
        ("cam/camera_info", ["cam/depth/image", "cam/image_raw/compressed"], "cam/image_raw/compressed"),
        ("camera/camera_info", ["camera2/image"], None),
        ("camera_info", ["left", "right"], None),
    ],
)
def test_camera_info_belongs_to_one_picture_or_none(info, pictures, camera):
    assert _camera_of(info, pictures) == camera
