"""Data under keys that no format knows is read by the real lerobot and TFDS under their usual keys."""

import numpy as np
import pytest

import refold
from refold.utils.registry import load_plugin
from tests.conformance import test_lerobot, tfds
from tests.manual import ROOT
from tests.own_data import in_memory, take, write_session

TAKES = [take(number) for number in range(3)]


@pytest.fixture
def sources(tmp_path):
    load_plugin(str(ROOT / "examples/lab_format.py"))
    return {tmp_path / "arrays": in_memory(), tmp_path / "hdf5": refold.open(write_session(tmp_path / "session.h5"))}


def test_lerobot_reads_it(sources):
    for folder, dataset in sources.items():
        refold.rewrite(dataset, folder, to="lerobot")
    requests = [{"call": "read", "folder": f, "backend": "pyav", "most": 12, "offsets": [0, 1]} for f in sources]
    frames = [(given, t) for given in TAKES for t in range(len(given["arm/angles"]))]
    for answer in test_lerobot.ask(test_lerobot.NEW, requests):
        assert "error" not in answer, answer["error"]
        assert (answer["length"], answer["fps"]) == (len(frames), 10)
        for index, (given, t) in enumerate(frames):
            item = answer["items"][index]
            assert (item["task"], item["frame_index"]) == (given["goal"], t)
            np.testing.assert_array_equal(item["observation.state"], given["arm/angles"][t])
            np.testing.assert_array_equal(item["action"], given["arm/targets"][t])
            for name in ("top", "wrist"):
                assert abs(item[f"observation.images.{name}"].astype(int) - given[f"cams/{name}/rgb"][t]).max() <= 4


def test_tfds_reads_it(sources):
    for folder, dataset in sources.items():
        refold.rewrite(dataset, folder, to="rlds")
    for answer in tfds.read_all(tfds.NEW, sources).values():
        assert "error" not in answer, answer["error"]
        for found, given in zip(answer["splits"]["train"], TAKES, strict=True):
            frames = np.arange(len(given["arm/angles"]))
            expected = {
                "observation/top": given["cams/top/rgb"],
                "observation/wrist": given["cams/wrist/rgb"],
                "observation/state": given["arm/angles"],
                "action": given["arm/targets"],
                "language_instruction": np.array([given["goal"].encode()] * len(frames), object),
                "is_first": frames == 0,
                "is_last": frames == frames[-1],
                "episode/success": given["episode/success"],
            }
            np.testing.assert_equal(
                {key: np.array(value).tolist() for key, value in found.items()},
                {key: np.array(value).tolist() for key, value in expected.items()},
            )
