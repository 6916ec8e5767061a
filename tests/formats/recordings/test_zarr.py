import json
import shutil

import imagecodecs
import numpy as np
import pytest
import zarr
from numcodecs import LZ4, Blosc, Delta, Zlib

import refold
from refold import RefoldError, RefoldWarning
from refold.testing import check_format
from tests.numbered import number_in
from tests.recorded import numbers, picture

ENDS = [4, 9, 11]
ARRAYS = {"action": numbers(1, 11, 2), "img": np.stack([picture(t + 1) for t in range(11)]), "step": np.arange(1, 12)}
LAYOUTS = {
    "2, blosc": (2, {"compressors": Blosc("zstd")}),
    "2, lz4, columns first": (2, {"compressors": LZ4(), "order": "F"}),
    "2, zlib, nested": (2, {"compressors": Zlib(), "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    "3": (3, {}),
    "3, checked": (3, {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]}),
    "3, sharded": (3, {"shards": True}),
}


def write(path, version=2, options=None, arrays=ARRAYS):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for key, values in arrays.items():
        own = {**(options or {}), "chunks": (3, *(max(1, side // 2) for side in values.shape[1:]))}
        own |= {"shards": (6, *(2 * side for side in own["chunks"][1:]))} if own.get("shards") else {}
        own |= {"filters": Delta("i8")} if key == "step" and version == 2 else {}
        group.create_array(f"data/{key}", data=values, config={"write_empty_chunks": True}, **own)
    group.create_array("meta/episode_ends", data=np.array(ENDS))
    group.attrs["robot"] = "arm"
    return path


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(("version", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_what_zarr_wrote_is_read(tmp_path, version, options, zipped):
    path = write(tmp_path / "buffer.zarr", version, options)
    dataset = refold.open(shutil.make_archive(str(path), "zip", path) if zipped else path)
    assert [len(episode) for episode in dataset] == [4, 5, 2] and dataset[2]["episode/robot"] == "arm"
    for key, values in ARRAYS.items():
        np.testing.assert_array_equal(np.concatenate([episode[key] for episode in dataset]), values)


def test_a_zip_keeps_the_contract(tmp_path):
    check_format("zarr", shutil.make_archive(str(tmp_path / "b.zarr"), "zip", write(tmp_path / "b.zarr")), fps=10)


def test_a_missing_or_cut_chunk_is_an_error(tmp_path):
    path = write(tmp_path / "buffer.zarr")
    (path / "data/action/1.0").unlink()
    (path / "data/step/0").write_bytes((path / "data/step/0").read_bytes()[:-3])
    with pytest.raises(RefoldError, match="chunk data/action/1.0 is missing"):
        refold.open(path)[1]["action"]
    with pytest.raises(RefoldError, match="chunk data/step/0 is corrupt"):
        refold.open(path)[0]["step"]
    assert refold.open(path, missing_chunks="fill")[1]["action"][:, 0].tolist() == [0, 0, 7, 8, 9]


def test_pickled_chunks_are_refused(tmp_path):
    about = write(tmp_path / "buffer.zarr") / "data/step/.zarray"
    about.write_text(json.dumps({**json.loads(about.read_text()), "dtype": "|O", "filters": [{"id": "pickle"}]}))
    with pytest.raises(RefoldError, match="codec 'pickle'"):
        refold.open(tmp_path / "buffer.zarr")


def test_umi_has_jpeg_xl_and_says_how_to_get_an_action(cli, tmp_path):
    widths = {"robot0_eef_pos": 3, "robot0_eef_rot_axis_angle": 3, "robot0_gripper_width": 1}
    path = write(tmp_path / "umi.zarr", arrays={key: numbers(1, 11, width) / 20 for key, width in widths.items()})
    (folder := path / "data/camera0_rgb").mkdir()
    about = {"zarr_format": 2, "shape": [11, 64, 96, 3], "chunks": [1, 64, 96, 3], "dtype": "|u1", "order": "C"}
    (folder / ".zarray").write_text(json.dumps({**about, "compressor": {"id": "imagecodecs_jpegxl", "level": 99}}))
    for t in range(11):
        (folder / f"{t}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(picture(t), level=99))
    zipped = shutil.make_archive(str(path), "zip", path)
    with pytest.warns(RefoldWarning, match="UMI records no action") as heard:
        dataset = refold.open(zipped)
    assert [number_in(own) for own in dataset[1]["camera0_rgb"]] == [4, 5, 6, 7, 8]
    assert dataset.schema.fps == pytest.approx(59.94, abs=0.001)
    steps = [part for step in str(heard[-1].message).split("'")[1::2] for part in ("-t", step)]
    result = cli("run", zipped, tmp_path / "out", "--to", "lerobot", *steps)
    assert result.status == 0, result.err
    assert refold.open(tmp_path / "out").schema["action"].shape == (7,)
