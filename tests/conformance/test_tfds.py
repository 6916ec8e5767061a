import numpy as np
import pytest
import simplejpeg

import refold
from refold import Field
from refold.media.codecs import EncodedImage
from refold.testing import make_dataset
from tests.conformance.tfds import NEW, OLD, ask, assert_reads_as, read_all
from tests.support import psnr, recipe, run_steps, sample_folders, write_rlds

DATASETS = sample_folders("features.json", "rlds", "rlds-schemas")
MODS = ["resize_and_jpeg_encode", "filter_success", "flip_image_channels", "flip_wrist_image_channels"]
# The first uses `optional`, and the second has ArrayRecord shards.
BEYOND_OLD_TFDS = ("kitchen_sink/", "kitchen_sink_array_record/")


@refold.register("test_reverse")
class Reverse(refold.Transform):
    def bind(self, schema):
        yield refold.Keep(lambda episode: np.arange(len(episode))[::-1])


@pytest.fixture(scope="module")
def copies(samples, tmp_path_factory):
    root = tmp_path_factory.mktemp("copies")
    for name in DATASETS:
        refold.rewrite(refold.open(samples / "data" / name), root / name)
    return root


@pytest.fixture(scope="module", params=[NEW, OLD])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def answers(release, samples, copies):
    return read_all(release, [root / name for name in DATASETS for root in (samples / "data", copies)])


@pytest.mark.parametrize("name", DATASETS)
def test_a_copy_is_the_same_dataset_to_tfds(release, answers, samples, copies, name):
    source, copy = answers[samples / "data" / name], answers[copies / name]
    if "error" in source:
        assert release == OLD and any(part in name for part in BEYOND_OLD_TFDS), source["error"]
        return
    assert_reads_as(source, refold.open(samples / "data" / name))
    assert_reads_as(copy, refold.open(samples / "data" / name))
    assert copy["features"] == source["features"]
    assert list(copy["bytes"].items()) == list(source["bytes"].items())


@pytest.fixture(scope="module")
def modded(samples, cli, tmp_path_factory):
    root, folders = tmp_path_factory.mktemp("modded"), {mod: [] for mod in MODS}
    for name in DATASETS:
        group, *path, _ = name.split("/")
        for mod in MODS:
            flags = ["--dataset", "/".join(path), "--data_dir", samples / "data" / group, "--mods", mod]
            result = cli("mod", *flags, "--target_dir", root / mod / group)
            assert result.status == 0 or "there is no" in result.err or "no top-level" in result.err, result.err
            folders[mod] += [root / mod / name] if result.status == 0 else []
    return folders


def test_tfds_reads_what_each_mod_makes(release, modded):
    assert all(modded.values())
    folders = [f for mod in MODS for f in modded[mod] if release == NEW or "kitchen_sink/" not in str(f)]
    for folder, answer in read_all(release, folders).items():
        assert_reads_as(answer, refold.open(folder))


def test_tfds_finds_a_modded_dataset_with_configs_by_its_bare_name(release, cli, tmp_path):
    refold.rewrite(make_dataset(), tmp_path / "in/made_up/small/1.0.0", to="rlds")
    (tmp_path / "in/made_up/.config").mkdir()
    (tmp_path / "in/made_up/.config/metadata.json").write_text('{"default_config_name": "small"}')
    flags = ["--data_dir", tmp_path / "in", "--target_dir", tmp_path / "out", "--mods=flip_image_channels"]
    assert cli("mod", "--dataset=made_up", *flags).status == 0
    (answer,) = ask(release, [{"call": "read", "name": "made_up", "data_dir": tmp_path / "out"}])
    assert_reads_as(answer, refold.open(tmp_path / "out/made_up"))


def test_tfds_reads_every_kind_of_field_that_we_encode(release, samples, tmp_path):
    fields = [
        *(Field(f"numbers/{t}", dtype=t, shape=(2, 3)) for t in ("bool", "int8", "uint64", "float16", "float64")),
        Field("rows", shape=(None, 3)),
        Field("grid", dtype="int16", shape=(None, None), encoding="zlib"),
        Field("pixel_mask", dtype="bool", shape=(6, 7), encoding="zlib"),
        Field("words", "text", "string", (None,)),
        Field("pair", "text", "string", (2,)),
        Field("grey", "image", "uint8", (8, 9, 1), "jpeg"),
        Field("deep_colour", "image", "uint16", (8, 9, 3), "png"),
        Field("any_size", "image", "uint8", (None, None, 4), "png"),
        Field("depth", "depth", "float32", (8, 9, 1), "png"),
        Field("episode/tags", "text", "string", (None,)),
        Field("episode/path", shape=(None, 2)),
        Field("episode/exact", dtype="float64"),
    ]
    made = make_dataset(fields)
    refold.rewrite(made, tmp_path / "made", to="rlds")
    # Reversing the frames makes the writer encode each of the source's odd features anew.
    sink = refold.open(samples / "data/rlds-schemas/kitchen_sink")
    steps = [Reverse()] + [{"drop": ["episode/*/operator", "episode/*/score"]}] * (release == OLD)
    refold.rewrite(sink, tmp_path / "sink", recipe(*steps))
    for folder, answer in read_all(release, [tmp_path / "made", tmp_path / "sink"]).items():
        assert_reads_as(answer, refold.open(folder))
    for key in set(made.schema) - {"grey"}:
        np.testing.assert_equal(refold.open(tmp_path / "made")[0][key], made[0][key], key)
    for ours, source in zip(refold.open(tmp_path / "sink"), sink, strict=True):
        for key, field in ours.schema.items():
            np.testing.assert_equal(ours[key], source[key] if field.per_episode else source[key][::-1], key)


def test_a_filter_that_empties_shards_and_a_split_leaves_a_readable_dataset(release, samples, tmp_path):
    source = refold.open(samples / "data/rlds-schemas/kitchen_sink")
    steps = [{"filter": {"episodes": {"train": [3]}}}, {"select": ["action"]}]
    refold.rewrite(source, tmp_path / "out", recipe(*steps))
    assert refold.open(tmp_path / "out").splits == {"train": 1}
    assert_reads_as(read_all(release, [tmp_path / "out"])[tmp_path / "out"], refold.open(tmp_path / "out"))


def test_split_expressions_pick_what_they_pick_in_tfds(samples):
    folder = samples / "data/rlds-schemas/kitchen_sink/default/1.2.3"
    slices = [":2", "-3:", "1:-1", "10%:90%", ":50%", "30%:", "-30%:", "12.5%:70%", "1shard", ":1shard", "1shard:"]
    slices += ["-1shard:", ":6", "3:3", ":101%", "2shard", "1%:2%", "1:50%", "20%:80", "1:2shard"]
    expressions = ["all", "val+train", "train[:2]+train[:2]", "all[:2]", "test", *(f"train[{s}]" for s in slices)]
    answers = ask(NEW, [{"call": "positions", "folder": folder, "expression": e} for e in expressions])
    starts = {"train": [0, 2], "val": [0, 1]}
    ours = {}
    for expression in expressions:
        try:
            places = [episode.place for episode in refold.open(folder, expression)]
        except refold.UsageError:
            places = []
        ours[expression] = [
            (p["file"].name, p["episode"] - starts[p["split"]][int(p["file"].name[-10])]) for p in places
        ]
    assert ours == {e: [] if "error" in answer else answer for e, answer in zip(expressions, answers, strict=True)}


def test_a_resized_photograph_is_as_close_to_the_exact_result_as_tensorflows(samples, tmp_path):
    files = sorted((samples / "data/coco/images").glob("*.jpg"))
    field = Field("observation/image", "image", "uint8", (None, None, 3), "jpeg")
    photographs = make_dataset([field], [{field.key: [EncodedImage(file.read_bytes(), field)]} for file in files])
    refold.rewrite(photographs, tmp_path / "out", recipe({"resize": {"size": 256}}), to="rlds")
    answers = ask(OLD, [{"call": "resize", "file": file, "size": [256, 256]} for file in files])
    for source, ours, theirs in zip(photographs, refold.open(tmp_path / "out"), answers, strict=True):
        np.testing.assert_array_equal(source[field.key][0], theirs["source"])
        exact = theirs["exact"].clip(0, 255)
        stored = simplejpeg.decode_jpeg(theirs["stored"], fastdct=True, fastupsample=False)
        print(f"PSNR: ours {psnr(ours[field.key][0], exact):.2f} dB, TensorFlow's {psnr(stored, exact):.2f} dB")
        assert psnr(ours[field.key][0], exact) > psnr(stored, exact) - 0.5


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_blended_depth_equals_tensorflows(dtype):
    field = Field("depth", "depth", dtype, (70, 300, 1))
    depth = np.random.default_rng(0).uniform(0, 5000, field.shape).astype(dtype)
    step = {"resize": {"size": 256, "depth_interpolation": "bilinear", "depth_rounding": "truncate"}}
    (ours,) = run_steps(make_dataset([field], [{"depth": [depth]}]), step)
    (theirs,) = ask(OLD, [{"call": "blend_depth", "values": depth.tolist(), "dtype": dtype, "size": [256, 256]}])
    error = np.abs(ours["depth"][0].astype(float) - theirs)
    # TensorFlow blends in float32, so a few values fall on the other side of a whole number.
    assert error.max() <= 1 and error.mean() < 0.02


def test_resized_and_padded_depth_unprojects_to_the_same_points(release, tmp_path):
    """The scene is a tilted plane, so the true depth of any ray is known."""
    camera, normal = np.array([[210.0, 0, 157.3], [0, 205, 121.9], [0, 0, 1]]), np.array([0.3, -0.2, 1])

    def rays(intrinsics, shape):
        rows, columns = np.indices(shape)
        return np.stack([columns, rows, np.ones(shape)], axis=-1) @ np.linalg.inv(intrinsics).T

    depth = (2000 / (rays(camera, (240, 320)) @ normal)).round().astype(np.uint16)[..., None]
    fields = [
        Field("observation/image", "image", "uint8", (240, 320, 3), "jpeg"),
        Field("observation/depth", "depth", "uint16", (240, 320, 1), "png"),
        Field("observation/camera_intrinsic_cv", shape=(3, 3)),
    ]
    values = ([np.zeros((240, 320, 3), np.uint8)], [depth], [camera])
    source = write_rlds(tmp_path / "in", fields, [{f.key: value for f, value in zip(fields, values, strict=True)}])
    (source / "refold.json").unlink()
    refold.rewrite(source, tmp_path / "out", recipe({"resize": {"size": [97, 120], "fit": "pad"}}, "pad"))
    (episode,) = read_all(release, [tmp_path / "out"])[tmp_path / "out"]["splits"]["train"]
    stored, intrinsics = episode[fields[1].key][0][..., 0], episode[fields[2].key][0]
    points = (rays(intrinsics, (128, 128)) * stored[..., None])[stored > 0]
    assert len(points) == 90 * 120
    # Nearest-neighbour depth is off by at most half a source pixel of the slope, which here is under 5 mm.
    assert np.abs(points @ normal - 2000).max() < 5
