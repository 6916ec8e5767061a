import os
from pathlib import Path

import numpy as np
import pytest

import refold
from refold.recipe.presets.open_x import DATASETS
from tests.support import assert_same_episodes

# What rlds_dataset_mod's script runs on each dataset, after resizing it.
BOTH = ["flip_wrist_image_channels", "flip_image_channels"]
MODS = {
    "kuka": ["filter_success"],
    "berkeley_autolab_ur5": ["flip_wrist_image_channels"],
    "stanford_hydra_dataset_converted_externally_to_rlds": BOTH,
    "utaustin_mutex": BOTH,
    "berkeley_fanuc_manipulation": BOTH,
}
NOT_OPEN_X = ("aloha_sim", "kitchen_sink", "libero", "rlu_atari")


def open_x_schemas():
    if not os.environ.get("REFOLD_SAMPLES"):
        return ["no samples"]
    folders = Path(os.environ["REFOLD_SAMPLES"], "data", "rlds-schemas").iterdir()
    return sorted(folder.name for folder in folders if folder.is_dir() and not folder.name.startswith(NOT_OPEN_X))


@pytest.mark.parametrize("name", open_x_schemas())
def test_the_preset_gives_what_the_mods_give(name, samples, cli, tmp_path):
    schemas = samples / "data" / "rlds-schemas"
    done = cli("run", schemas / name, tmp_path / "preset", "--recipe", f"oxe/{name}")
    assert done.status == 0, done.err
    mods = ",".join(["resize_and_jpeg_encode", *MODS.get(name, [])])
    assert cli("mod", "--dataset", name, "--data_dir", schemas, "--target_dir", tmp_path, "--mods", mods).status == 0
    ours = refold.open(tmp_path / "preset")
    assert_same_episodes(list(ours), list(refold.open(tmp_path / name)))
    assert len(ours)
    for field in ours.schema.values():
        assert not field.is_picture or field.size == (256, 256)
        assert field.kind != "image" or field.encoding == "jpeg"


def test_the_repairs_stay_off_the_robot():
    frame = {key: np.full((256, 256, 3), (200, 0, 10), np.uint8) for key in ("image", "wrist_image")}
    inputs, _ = refold.Recipe.load("oxe/utaustin_mutex").apply({"observation": frame})
    np.testing.assert_array_equal(inputs["observation/image"], frame["image"])


def test_only_the_known_datasets_are_flipped_or_filtered():
    assert {name for name in DATASETS if refold.Recipe.load(f"oxe/{name}").prepare} == set(MODS)


def test_a_name_may_leave_out_its_long_ending():
    full = refold.Recipe.load("oxe/stanford_hydra_dataset_converted_externally_to_rlds")
    assert refold.Recipe.load("oxe/stanford_hydra") == refold.Recipe.load("oxe/stanford_hydra_dataset") == full
