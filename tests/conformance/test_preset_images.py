"""Each preset's images on the robot, against the library that its policy resizes with."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import refold
from refold import Field
from refold.testing import make_dataset
from scripts.environments import lerobot_python, run_offline, tfds_python
from tests.conformance.tfds import NEW
from tests.presets.plain import black_bars
from tests.presets.stand_ins import load, write_tokenizer

# Out of 255. Both sides round, up to twice, and not at the same points.
WORST, AVERAGE = 2, 0.5


@pytest.fixture(scope="module")
def images(samples):
    """Real frames and photographs, to be shrunk and enlarged, wide and tall."""
    data = samples / "data"
    frames = {
        "small": refold.open(data / "rlds/bridge_dataset")[0]["observation/image_0"][0],
        "humanoid": refold.open(data / "lerobot/g1_av1_v30")[0].frame(0)["observation.images.cam_high"],
    }
    photographs = {path.stem: Image.open(path) for path in sorted((data / "coco/images").iterdir())[:3]}
    frames |= {name: np.asarray(image.convert("RGB")) for name, image in photographs.items()}
    return {**frames, "tall": np.ascontiguousarray(frames["humanoid"][:, 100:371])}


def from_the_library(name, images, folder):
    if name == "pi0":
        return {f"{title}:front": black_bars(image) / 255 * 2 - 1 for title, image in images.items()}
    python = tfds_python(NEW) if name in ("openvla", "octo") else lerobot_python("0.7.1")[0]
    np.savez(folder / "in.npz", **images)
    run_offline(python, Path(__file__).with_name("preset_images_side.py"), name, folder / "in.npz", folder / "out.npz")
    return dict(np.load(folder / "out.npz"))


@pytest.mark.parametrize("name", ["gr00t", "octo", "openvla", "pi0", "smolvla"])
def test_the_images_are_within_the_stated_tolerance(name, images, tmp_path):
    fields = [Field(key, "image", "uint8", (8, 8, 3)) for key in ("front", "wrist")]
    fields += [Field(key, shape=(3,)) for key in ("observation.state", "action")]
    dataset = make_dataset([*fields, Field("task", "text", "string")])
    recipe = load(name, write_tokenizer(tmp_path)).fit(dataset)
    found = {}
    for title, expected in from_the_library(name, images, tmp_path).items():
        image, key = images[title.partition(":")[0]], title.partition(":")[2]
        observation = {"front": image, "wrist": image, "observation.state": np.zeros(3, np.float32), "task": "go"}
        ours = recipe.stream().apply(observation)[0][key]
        ours = ours[-1] if name == "octo" else ours
        assert ours.shape == expected.shape, title
        levels = np.abs(ours - expected.astype(float)) * (1 if ours.dtype == np.uint8 else 127.5)
        found[title] = (round(float(levels.max()), 2), round(float(levels.mean()), 3))
    print(name, found)
    assert np.all(np.max([*found.values()], axis=0) <= (WORST, AVERAGE)), found
