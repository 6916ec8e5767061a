import io
import json

import numpy as np
import pytest
from PIL import Image

import refold
from refold import Field
from tests.formats.rlds import records
from tests.support import write_rlds


def picture(name, kind="image", dtype="uint8", shape=(70, 90, 3), encoding="png"):
    return Field(f"observation/{name}", kind, dtype, shape, encoding)


@pytest.fixture
def mod(cli, tmp_path):
    """Store these fields as `name/1.0.0`, as TFDS would have, and run the mods."""

    def run(mods, fields=None, episodes=None, *flags):
        source = write_rlds(tmp_path / "in/name/1.0.0", fields, episodes)
        (source / "refold.json").unlink()
        places = [f"--data_dir={tmp_path / 'in'}", "--target_dir", tmp_path / "out"]
        limits = ["--n_workers=40", "--max_episodes_in_memory", 1]
        result = cli("mod", "--dataset=name", *places, f"--mods={mods}", *limits, *flags)
        return result, refold.open(source), result.status == 0 and refold.open(tmp_path / "out/name/1.0.0")

    return run


def test_which_fields_are_resized_and_how_each_is_stored(mod):
    fields = {
        picture("image"): ((256, 256, 3), "jpeg"),
        picture("cameras/front"): ((256, 256, 3), "jpeg"),
        picture("with_alpha", shape=(64, 64, 4)): ((256, 256, 4), "png"),
        picture("deep", dtype="uint16"): ((256, 256, 3), "png"),
        picture("tensor_rgb", encoding=None): ((256, 256, 3), None),
        picture("a_depth", "depth", "float32", (70, 90, 1)): ((256, 256, 1), "png"),
        picture("b_depth", "depth", "uint8", (70, 90, 1), "jpeg"): ((256, 256, 1), "png"),
        picture("c_depth", "depth", "int32", (70, 90), "zlib"): ((256, 256), "zlib"),
        picture("small", shape=(63, 90, 3)): ((63, 90, 3), "png"),
        picture("any_size", shape=(None, None, 3)): ((None, None, 3), "png"),
        picture("optical_flow", "array", "float32", (70, 90, 2), None): ((70, 90, 2), None),
        picture("depth_cloud", "array", "float32", (512, 3), None): ((512, 3), None),
        Field("episode/goal_image", "image", "uint8", (70, 90, 3), "png"): ((70, 90, 3), "png"),
    }
    result, _, output = mod("resize_and_jpeg_encode", list(fields))
    assert {field: (output.schema[field.key].shape, output.schema[field.key].encoding) for field in fields} == fields
    assert all(part in result.err for part in ("enlarges", "blends depth", "refold run", "upscale: false"))
    assert output[0]["observation/c_depth"].dtype == np.int32


def test_jpeg_is_written_as_tfds_writes_it(mod, tmp_path):
    _, source, _ = mod("resize_and_jpeg_encode", [picture("image", shape=(256, 256, 3))])
    reference = io.BytesIO()
    Image.fromarray(source[0]["observation/image"][0]).save(reference, "jpeg", quality=95, subsampling=2)
    ours = records.examples(tmp_path / "out/name/1.0.0")[0]["steps/observation/image"][1][0]
    assert ours[20:] == reference.getvalue()[20:]  # The header before this holds only the resolution.


def test_an_image_that_is_as_wanted_already_keeps_its_bytes(mod, tmp_path):
    mod("resize_and_jpeg_encode", [picture("image", shape=(256, 256, 3), encoding="jpeg")])
    assert records.examples(tmp_path / "out/name/1.0.0") == records.examples(tmp_path / "in/name/1.0.0")


def test_integer_depth_is_blended_and_truncated(mod):
    depth = np.tile(np.array([1000, 1001], np.uint16), (1, 512, 256))[..., None]
    depth[:, :100] = 2000
    _, _, output = mod(
        "resize_and_jpeg_encode", [picture("depth", "depth", "uint16", (512, 512, 1))], [{"observation/depth": depth}]
    )
    column = output[0]["observation/depth"][0, :, 9, 0]
    assert column[:49].tolist() == [2000] * 49 and column[51:].tolist() == [1000] * 205 and 1000 < column[50] < 2000


def test_what_cannot_follow_its_camera_is_a_warning_and_stays_as_upstream_leaves_it(mod):
    fields = [picture("left_image"), picture("right_image"), picture("left_depth", "depth", "uint16", (64, 64, 1))]
    fields += [picture("right_depth", "depth", "uint16", (8, 8, 1))]
    fields += [Field(f"observation/{name}", shape=(3, 3)) for name in ("K", "left_intrinsics")]
    result, source, output = mod("resize_and_jpeg_encode", fields)
    assert all(f"'observation/{name}' cannot follow" in result.err for name in ("K", "left_depth", "right_depth"))
    assert output.schema["observation/left_depth"].shape == (256, 256, 1)
    for key in ("observation/K", "observation/right_depth"):
        np.testing.assert_array_equal(output[0][key], source[0][key])
    assert not np.allclose(output[0]["observation/left_intrinsics"], source[0]["observation/left_intrinsics"])


def test_flips_and_the_filter(mod):
    names = ["image", "wrist_image", "hand_image", "other"]
    fields = [*(picture(name, shape=(2, 2, 3)) for name in names), Field("episode/success", dtype="bool")]
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 2, 2, 3)
    episodes = [{**{f"observation/{n}": pixels + i for n in names}, "episode/success": i == 1} for i in range(3)]
    _, _, output = mod("flip_wrist_image_channels,filter_success", fields, episodes)
    (episode,) = output
    assert [episode[f"observation/{name}"][0, 0, 0].tolist() for name in names] == [
        [1, 2, 3],
        [3, 2, 1],
        [3, 2, 1],
        [1, 2, 3],
    ]


@pytest.mark.parametrize(
    ("mods", "complaint"),
    [
        ("flip_wrist_image_channels", "there is no 'observation/wrist_image' or 'observation/hand_image'"),
        ("filter_success", "no top-level 'success'"),
        ("resize_and_jpg_encode", "Did you mean 'resize_and_jpeg_encode'?"),
        ("missing.yaml", "no recipe file"),
    ],
)
def test_a_mod_that_does_not_apply_is_an_error(mod, tmp_path, mods, complaint):
    result, _, _ = mod(mods, [picture("image")])
    assert result.status == 2 and complaint in result.err
    assert not (tmp_path / "out").exists()


def test_recipe_files_and_plugins_stand_among_the_mods_in_order(mod, tmp_path):
    (tmp_path / "own.yaml").write_text("transforms:\n- rename: {observation/front: observation/image}\n")
    (tmp_path / "mods_plugin.py").write_text(
        "import refold\n@refold.register('test_red_only')\nclass RedOnly(refold.FieldTransform):\n"
        "    kinds = ('image',)\n    def forward(self, value, field):\n"
        "        return value * [True, False, False]\n"
    )
    mods = f"{tmp_path / 'own.yaml'},test_red_only,flip_image_channels"
    _, source, output = mod(mods, [picture("front")], None, "--plugin", tmp_path / "mods_plugin.py")
    np.testing.assert_array_equal(output[0]["observation/image"][..., 2], source[0]["observation/front"][..., 0])
    assert not output[0]["observation/image"][..., :2].any()


def test_a_config_and_a_version_can_be_named(cli, tmp_path):
    for folder in ("a/1.0.0", "b/1.0.0", "b/1.1.0", "b/2.0.0"):
        write_rlds(tmp_path / "in/name" / folder)
    flags = ["--data_dir", tmp_path / "in", "--target_dir", tmp_path / "out", "--mods", "flip_image_channels"]
    assert cli("mod", "--dataset", "name/b:1.*.*", *flags).status == 0
    assert json.loads((tmp_path / "out/name/b/1.1.0/dataset_info.json").read_text())["version"] == "1.1.0"
    assert "Did you mean 'name'?" in cli("mod", "--dataset", "nmae", *flags).err
