import copy
import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import refold
from refold import DataError, Field, RefoldWarning, UsageError
from refold.media import warp
from refold.testing import make_dataset
from tests.support import recipe, run_steps

KINDS = {"image": "image", "depth": "depth", "mask": "mask", "K": "intrinsics", "boxes": "boxes", "points": "points"}


def with_fields(sample, *steps, **more):
    fields = {key: {"kind": kind, **more.get(key, {})} for key, kind in KINDS.items() if key in sample}
    return recipe(*steps, fields=fields)


def pad_options(config, depth_config=None):
    names = {"stride": "multiple_of", "shape": "size", "pad2square": "square", "mode": "mode", "value": "value"}
    options = {names[name]: value for name, value in config.items() if name in names}
    return {
        **options,
        **{f"depth_{name}": value for name, value in (depth_config or {}).items()},
        "emit": ["margins", "sizes"],
    }


def test_every_padding_vector(samples):
    vectors = json.loads((samples / "vectors/center_pad.json").read_text())
    fields = {"image": {"kind": "image", "shape": [None, None, None]}, "depth": {"kind": "depth"}}
    keys = ("image", "intrinsics", "boxes", "depth")
    for case in vectors["cases"]:
        dtypes = dict.fromkeys(keys, "float32") | {"image": case["dtype"]}
        given = [{key: np.array(sample[key], dtypes[key]) for key in keys} for sample in case["samples"]]
        step = {"pad": pad_options(case["config"], case["depth_config"])}
        batch, _ = recipe(step, fields=fields).apply_batch(given)
        for i, expected in enumerate(case["expected"]):
            found = {**{key: batch[key][i] for key in keys}, "boxes": batch["boxes"][i][batch["boxes_mask"][i]]}
            for key in keys:
                assert (found[key].tolist(), found[key].dtype) == (expected[key], dtypes[key]), (case["name"], key)
            assert batch["image_margins"][i].reshape(-1, 4)[0].tolist() == expected["padding"]
            size = "image_size" if case["config"].get("update_input_hw") else "image_original_size"
            assert batch[size][i].reshape(-1, 2)[0].tolist() == expected["input_hw"]
    for case in vectors["geometry"]:
        given = [{"image": np.zeros((*size, 3), np.uint8)} for size in case["sizes"]]
        batch, _ = recipe({"pad": pad_options(case["config"])}).apply_batch(given)
        assert list(batch["image"].shape[1:3]) == case["target"] and batch["image_margins"].tolist() == case["padding"]


def row(*values):
    return {"image": np.array(values, np.uint8).reshape(1, -1, 1)}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": [1, 2]}, "larger than the canvas"),
        ({"multiple_of": 0}, "greater than or equal to 1"),
        ({"size": 8, "square": True}, "not both"),
        ({"mode": "reflect", "value": 3}, "no use with"),
        ({"value": -1.5}, "cannot be filled with"),
    ],
)
def test_padding_never_crops_and_refuses_options_that_disagree(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        recipe({"pad": options}).apply(row(1, 2, 3, 4, 5))


def test_samples_that_share_an_array_are_each_moved_once_and_not_edited():
    shared = np.eye(3)
    given = [{**row(1, 2), "K": shared} for _ in range(2)]
    batch, _ = recipe({"pad": {"size": [1, 6]}}).apply_batch(given)
    assert batch["K"][:, 0, 2].tolist() == [2, 2] and (shared == np.eye(3)).all()


def test_depth_with_a_channel_and_a_full_projection_are_padded_on_the_right_axes():
    projection = np.arange(12.0).reshape(3, 4)
    sample = {"image": np.ones((2, 2, 3), np.uint8), "depth": np.ones((2, 2, 1)), "K": projection}
    padded, _ = recipe({"pad": {"size": [4, 6]}}).apply(sample)
    assert padded["depth"].shape == (4, 6, 1)
    np.testing.assert_array_equal(padded["K"], projection + np.outer([2, 1, 0], projection[2]))


@pytest.mark.parametrize(
    ("mode", "expected"), [("reflect", [2, 1] * 4), ("circular", [2, 1] * 4), ("replicate", [1] * 4 + [2] * 4)]
)
def test_a_margin_wider_than_a_flipped_view_continues_the_pattern(mode, expected):
    padded, _ = recipe({"pad": {"size": [1, 8], "mode": mode}}).apply({"image": row(2, 1)["image"][:, ::-1]})
    assert padded["image"].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"flip": {}}, lambda x: x[:, ::-1]),
        ({"flip": {"axis": "vertical"}}, lambda x: x[::-1]),
        *(({"rotate": {"degrees": 90 * k}}, lambda x, k=k: np.rot90(x, k)) for k in (1, 2, 3, -1, 4)),
        ({"crop": {"size": [2, 4]}}, lambda x: x[1:3, 1:5]),
        ({"crop": {"box": [2, 1, 7, 3]}}, lambda x: x[1:3, 2:7]),
        ({"crop": {"area": 0.36}}, lambda x: x[1:4, 1:5]),
        ({"pad": {"size": [6, 9], "align": "bottom_left"}}, lambda x: np.pad(x, [(1, 0), (0, 2), (0, 0)])),
    ],
)
def test_steps_that_only_move_pixels(step, expected):
    image = np.arange(105, dtype=np.uint8).reshape(5, 7, 3)
    np.testing.assert_array_equal(recipe(step).apply({"image": image})[0]["image"], expected(image))


@pytest.mark.parametrize(
    ("options", "shape", "margins"),
    [
        ({"fit": "pad"}, (224, 224), [0, 0, 28, 28]),
        ({"fit": "pad", "align": "bottom_right"}, (224, 224), [0, 0, 56, 0]),
        ({"fit": "contain"}, (168, 224), [0, 0, 0, 0]),
        ({"fit": "cover"}, (224, 224), [0, 0, 0, 0]),
        ({"fit": "pad", "upscale": False}, (224, 224), [80, 80, 88, 88]),
    ],
)
def test_fits(options, shape, margins):
    step = {"resize": {"size": 224, "emit": ["margins", "pixel_mask"], **options}}
    found, _ = recipe(step).apply({"image": np.full((48, 64, 3), 9, np.uint8), "K": np.eye(3)})
    assert found["image"].shape[:2] == shape and found["image_margins"].tolist() == margins
    np.testing.assert_array_equal(found["image_pixel_mask"], found["image"][..., 0] == 9)
    assert found["K"][0, 0] == pytest.approx(found["K"][1, 1], rel=0.005)


SIZES = st.tuples(st.integers(60, 130), st.integers(60, 130))
UPRIGHT = st.one_of(
    st.builds(
        lambda s, f: {"resize": {"size": s, "fit": f}}, SIZES, st.sampled_from(["stretch", "pad", "cover", "contain"])
    ),
    st.builds(
        lambda m, a: {"pad": {"multiple_of": m, "align": a}},
        st.integers(1, 40),
        st.sampled_from(["center", "top_right"]),
    ),
    st.builds(lambda area: {"crop": {"area": area}}, st.floats(0.7, 1)),
    st.builds(lambda axis: {"flip": {"axis": axis}}, st.sampled_from(["horizontal", "vertical"])),
    st.builds(lambda k: {"rotate": {"degrees": 90 * k}}, st.integers(-3, 3)),
    st.builds(lambda s: {"random_resized_crop": {"size": s, "scale": [0.7, 1], "ratio": [0.8, 1.2]}}, SIZES),
    st.just("random_flip"),
)
OBLIQUE = st.builds(
    lambda d, e: {"rotate": {"degrees": d, "expand": e}}, st.floats(-180, 180), st.booleans()
) | st.just({"random_rotate": {"degrees": 30}})


def scene(rng):
    """A soft marker drawn where a 3D point projects, and fields that know where it is."""
    camera = np.array([[110, 0, 59.5], [0, 105, 49.5], [0, 0, 1]]) + rng.uniform(-2, 2) * np.eye(3, k=2)
    point = np.array([*rng.uniform(-0.08, 0.08, 2), 1.5])
    x, y = project(camera, point)
    rows, columns = np.indices((100, 120))
    marker = 250 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18)
    sample = {
        "image": np.repeat(marker.round().astype(np.uint8)[..., None], 3, axis=2),
        "depth": rng.choice([257, 40_001, 65_535], (100, 120)).astype(np.uint16),
        "mask": rng.choice([3, 200], (100, 120)).astype(np.uint8),
        "K": camera,
        "points": np.array([[x + 0.5, y + 0.5], [-7, 300]], np.float32),
        "boxes": np.array([[x - 4.5, y - 2.5, x + 5.5, y + 3.5], [-5, -5, 200, 30]], np.float32),
    }
    return sample, point


def project(camera, point):
    projected = camera @ point
    return projected[:2] / projected[2]


@given(st.lists(UPRIGHT | OBLIQUE, min_size=1, max_size=4), st.integers(0, 99))
@settings(max_examples=150)
def test_everything_follows_a_random_chain_and_comes_back(steps, seed):
    sample, point = scene(np.random.default_rng(seed))
    untouched, chain = copy.deepcopy(sample), with_fields(sample, *steps)
    moved, trace = chain.apply(sample, training=True, seed=seed)
    np.testing.assert_equal(sample, untouched)

    weights = moved["image"][..., 0].astype(float)
    assume(max(edge.max() for edge in (weights[0], weights[-1], weights[:, 0], weights[:, -1])) < 3)
    centre = (np.indices(weights.shape)[::-1] * weights).sum(axis=(1, 2)) / weights.sum()
    assert np.linalg.norm(centre - project(moved["K"], point)) < 0.25
    np.testing.assert_allclose(moved["points"][0] - 0.5, project(moved["K"], point), atol=1e-3)
    np.testing.assert_allclose(moved["boxes"][0].reshape(2, 2).mean(axis=0), moved["points"][0], atol=1e-3)
    assert moved["depth"].dtype == np.uint16 and moved["depth"].shape == moved["mask"].shape == weights.shape
    assert set(np.unique(moved["depth"])) - {0} == {257, 40_001, 65_535} and set(np.unique(moved["mask"])) <= {
        0,
        3,
        200,
    }

    back = chain.invert(moved, trace)
    assert all(back[key].shape == sample[key].shape for key in sample)
    for key in ("points", "K"):
        np.testing.assert_allclose(back[key], sample[key], atol=1e-3)
    growth = (back["boxes"] - sample["boxes"]) * [-1, -1, 1, 1]
    oblique = any("random_rotate" in step or ("rotate" in step and step["rotate"]["degrees"] % 90) for step in steps)
    assert growth.min() > -1e-3 and (oblique or growth.max() < 1e-3)


@given(st.lists(UPRIGHT | OBLIQUE, min_size=1, max_size=3), st.integers(0, 99))
def test_each_depth_value_comes_from_where_the_intrinsics_say(steps, seed):
    sample = {"depth": np.arange(1, 1 + 100 * 120, dtype=np.uint16).reshape(100, 120), "K": np.eye(3)}
    moved, _ = with_fields(sample, *steps).apply(sample, training=True, seed=seed)
    rows, columns = np.nonzero(moved["depth"])
    expected = np.linalg.solve(moved["K"], [columns, rows, np.ones(len(rows))])[:2]
    found = np.divmod(moved["depth"][rows, columns] - 1, 120)[::-1]
    assert np.abs(found - expected).max() <= (0.501 if len(steps) == 1 else 3)


def test_intrinsics_may_count_from_the_corner():
    sample = {"image": np.zeros((8, 8, 3), np.uint8), "K": np.array([[8, 0, 4], [0, 8, 4], [0, 0, 1]])}
    for origin, centre in (("center", 1.75), ("corner", 2)):
        halved, _ = with_fields(sample, {"resize": {"size": 4}}, K={"origin": origin}).apply(sample)
        assert halved["K"].tolist() == [[4, 0, centre], [0, 4, centre], [0, 0, 1]]


def test_a_chain_resamples_once_and_never_sees_what_was_cropped(monkeypatch):
    calls = []
    monkeypatch.setattr(warp, "resample", lambda *given, real=warp.resample: calls.append(1) or real(*given))
    image = np.full((60, 80, 3), 255, np.uint8)
    image[10:50, 10:70] = 100
    steps = [
        {"crop": {"size": [40, 60]}},
        {"resize": {"size": 30}},
        "flip",
        {"resize": {"size": 12}},
        {"pad": {"size": 14}},
    ]
    found, _ = recipe(*steps).apply({"image": image})
    assert len(calls) == 1 and set(np.unique(found["image"])) == {0, 100}


def test_a_fine_checkerboard_becomes_an_even_grey_and_is_the_same_stored_and_applied(tmp_path):
    board = np.repeat((np.indices((128, 160)).sum(axis=0) % 2 * 255).astype(np.uint8)[..., None], 3, axis=2)
    shrink = recipe({"resize": {"size": [32, 40]}})
    dataset = make_dataset([Field("image", "image", "uint8", board.shape, "png")], [{"image": [board]}])
    refold.rewrite(dataset, tmp_path, shrink, to="rlds")
    applied = shrink.apply({"image": board})[0]["image"]
    np.testing.assert_array_equal(refold.open(tmp_path)[0]["image"][0], applied)
    assert np.abs(applied - 127.5).max() < 2


def test_clipping_drops_emptied_boxes_with_their_labels():
    sample = {
        "image": np.zeros((10, 10, 3), np.uint8),
        "boxes": np.array([[0, 0, 2, 2], [1, 3, 6, 12], [4, 4, 5, 5]]),
        "labels": np.array([7, 8, 9]),
        "names": ["a", "b", "c"],
    }
    fields = {"names": {"rows": "boxes"}}
    assert recipe({"crop": {"size": 6}}).apply(sample)[0]["boxes"][0].tolist() == [-2, -2, 0, 0]
    clipped, _ = recipe({"crop": {"size": 6, "clip_boxes": True}}, fields=fields).apply(sample)
    assert clipped["boxes"].tolist() == [[0, 1, 4, 6], [2, 2, 3, 3]]
    assert (clipped["labels"].tolist(), clipped["names"]) == ([8, 9], ["b", "c"])


def test_any_number_of_predictions_go_back_to_each_samples_own_pixels():
    fields = {key: {"kind": key} for key in ("boxes", "depth")}
    letterbox = recipe({"resize": {"size": 20, "fit": "pad"}}, fields=fields, targets=list(fields))
    _, trace = letterbox.apply_batch([{"image": np.zeros((*size, 3), np.uint8)} for size in ((20, 40), (80, 40))])
    box = [5.0, 5, 15, 15, 0.9]
    back = letterbox.invert({"boxes": np.tile(box, (2, 7, 1)), "depth": np.ones((2, 20, 20), np.float32)}, trace)
    assert back["boxes"].shape == (2, 7, 5) and back["boxes"][:, 3].tolist() == [
        [10, 0, 30, 20, 0.9],
        [0, 20, 40, 60, 0.9],
    ]
    assert [depth.shape for depth in back["depth"]] == [(20, 40), (80, 40)]
    ragged = letterbox.invert({"boxes": [np.zeros((0, 4)), np.array([box[:4]] * 3)]}, trace)["boxes"]
    assert ragged[0].shape == (0, 4) and ragged[1].tolist() == [[0, 20, 40, 60]] * 3
    assert letterbox.invert({"boxes": [box[:4]]}, trace[0])["boxes"].tolist() == [[10, 0, 30, 20]]
    with pytest.raises(DataError, match="it has 3 samples, but the trace has 2"):
        letterbox.invert({"boxes": np.zeros((3, 1, 4))}, trace)


def camera(key, size=(8, 8)):
    return Field(key, "image", "uint8", (*size, 3), "png")


@pytest.mark.parametrize(
    ("odd", "fields", "line"),
    [
        (Field("left_depth", "depth", shape=(4, 4), camera="left"), {}, "{left_depth: {camera: null}}"),
        (Field("K", "intrinsics", shape=(3, 4)), {}, "{K: {camera: left}}"),
        (Field("focal", shape=(4,)), {"focal": {"kind": "intrinsics"}}, "{focal: {kind: array}}"),
    ],
)
def test_a_field_that_cannot_follow_is_an_error_that_names_the_line_which_settles_it(odd, fields, line):
    schema = refold.Schema([camera("left"), camera("right"), odd])
    with pytest.raises(UsageError) as refusal:
        recipe({"resize": {"size": 6}}, fields=fields).plan(schema)
    assert f"`fields: {line}`" in str(refusal.value)
    recipe({"resize": {"size": 6}}, fields=refold.recipe.files.parse_yaml(line)).plan(schema)


def test_depth_of_another_size_is_caught_where_sizes_show_only_in_the_data():
    fields = [camera("image", (None, None)), Field("depth", "depth", shape=(None, None), camera="image")]
    dataset = make_dataset(fields, [{"image": [np.zeros((8, 8, 3), np.uint8)], "depth": [np.zeros((4, 4), "f4")]}])
    with pytest.raises(DataError, match=r"field 'depth', frame 0: it is \(4, 4\)"):
        run_steps(dataset, {"resize": {"size": 6}})[0]["depth"]


def test_intrinsics_of_an_episode_follow_too_and_the_stored_rewrite_inverts(cli, tmp_path):
    fields = [camera("image", (8, 16)), Field("episode/K", "intrinsics", shape=(3, 3), camera="image"), Field("reward")]
    source = make_dataset(fields)
    steps = [
        {"filter": {"episodes": [0, 2]}},
        "flip",
        {"pad": {"square": True, "emit": ["margins"]}},
        {"drop": "reward"},
    ]
    refold.rewrite(source, tmp_path / "out", recipe(*steps, {"rename": {"image": "front"}}), to="rlds")
    expected = [[-1, 0, 15], [0, 1, 4], [0, 0, 1]] @ source[0]["episode/K"]
    np.testing.assert_allclose(refold.open(tmp_path / "out")[0]["episode/K"], expected, atol=1e-5)
    result = cli("invert", tmp_path / "out", tmp_path / "back")
    assert all(part in result.out.split("Stayed:")[1] for part in ("(filter)", "it removed reward"))
    back = refold.open(tmp_path / "back")
    assert set(back.schema) == {"image", "episode/K"}
    np.testing.assert_array_equal(back[1]["image"], source[2]["image"])
    np.testing.assert_allclose(back[1]["episode/K"], source[2]["episode/K"], atol=1e-5)
    assert "nothing to invert" in cli("invert", tmp_path / "back", tmp_path / "again").err


def noise(*shape):
    return np.random.default_rng(0).integers(0, 255, shape, np.uint8)


AUGMENT = [
    {"random_resized_crop": {"size": 12}},
    {"random_rotate": {"degrees": 20}},
    {"color_jitter": {"brightness": 0.5}},
]


@pytest.mark.parametrize("step", AUGMENT, ids=str)
def test_a_draw_is_shared_by_a_window_and_differs_by_camera_sample_and_seed(step):
    frames = np.stack([noise(16, 16, 3)] * 2)
    fields = {key: {"kind": "image", "shape": [None, None, 3]} for key in "ab"}
    augment, sample = recipe(step, fields=fields), {"a": frames, "b": frames}
    batch, _ = augment.apply_batch([sample, sample], training=True, seed=3)
    np.testing.assert_array_equal(batch["a"][:, 0], batch["a"][:, 1])
    np.testing.assert_array_equal(augment.apply(sample, training=True, seed=3)[0]["a"], batch["a"][0])
    others = [batch["b"][0], batch["a"][1], *(augment.apply(sample, training=True, seed=s)[0]["a"] for s in (4, None))]
    assert not any(np.array_equal(other, batch["a"][0]) for other in others)


def test_a_step_of_another_name_does_not_change_a_draw():
    sample = {"image": noise(16, 16, 3), "K": np.eye(3)}
    alone, among = (recipe(*steps).apply(sample, True, 5)[0]["K"] for steps in (AUGMENT[:1], [AUGMENT[2], AUGMENT[0]]))
    np.testing.assert_array_equal(alone, among)


def test_in_evaluation_mode_each_augmentation_is_its_fixed_counterpart():
    sample = {"image": noise(20, 20, 3), "depth": noise(20, 20)}
    np.testing.assert_equal(recipe(*AUGMENT[1:], {"random_flip": {"p": 1}}).apply(sample)[0], sample)
    found, _ = recipe({"random_resized_crop": {"size": 16, "scale": [0.48, 0.8]}}).apply(sample)
    np.testing.assert_equal(found, {key: value[2:18, 2:18] for key, value in sample.items()})


def test_a_random_flip_beside_an_action_draws_a_warning():
    with pytest.warns(RefoldWarning, match=r"step 1 \(random_flip\): the image is mirrored but the action"):
        recipe("random_flip").plan(make_dataset().schema)
    assert not recipe({"drop": "action"}, "random_flip").plan(make_dataset().schema).warnings


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"brightness": [2, 2]}, [[200, 100, 0], [255, 255, 255]]),
        ({"saturation": [0, 0]}, [[59] * 3, [200] * 3]),
        ({"contrast": [0, 0]}, [[130] * 3] * 2),
        ({"hue": [0.5, 0.5]}, [[18, 68, 118], [200] * 3]),
    ],
)
def test_colour_changes_leave_depth_and_masks_alone(options, expected):
    sample = {"image": np.array([[[100, 50, 0], [200] * 3]], np.uint8), "depth": noise(1, 2), "mask": noise(1, 2)}
    found, _ = with_fields(sample, {"color_jitter": options}).apply(sample, training=True)
    np.testing.assert_allclose(found.pop("image")[0], expected, atol=1)
    np.testing.assert_equal(found, {key: sample[key] for key in found})


@pytest.mark.parametrize("shape", [(4,), (9,), (4, 4)])
def test_intrinsics_in_another_shape_are_never_left_stale(shape):
    with pytest.raises(UsageError, match="needs a 3x3 or 3x4 matrix"):
        recipe("flip").apply({"image": noise(8, 9, 3), "intrinsics": np.ones(shape)})


@pytest.mark.parametrize("odd", [{"masks": noise(2, 8, 9) > 9}, {"top": np.ones((3, 8, 9))}, {"bbox": np.ones((1, 4))}])
def test_what_looks_attached_and_is_not_draws_a_warning(odd):
    with pytest.warns(RefoldWarning, match="stays as it is, though 'image' moves"):
        recipe("flip").apply({"image": noise(8, 9, 3), **odd})


def test_coloured_segmentations_scored_boxes_and_short_names_of_sides():
    sample = {"image": noise(8, 9, 3), "segmentation": noise(8, 9, 3) // 128 * 99, "gt_boxes": [[0, 0, 30, 4, 0.5]]}
    sample["joints"] = np.array([[1, 1], [2, 2], [3, 3]])
    fields = {"joints": {"kind": "points", "names": ["LEye", "Nose", "REye"]}}
    found, _ = recipe({"resize": {"size": [4, 9], "clip_boxes": True}}, "flip", fields=fields).apply(sample)
    assert set(np.unique(found["segmentation"])) == {0, 99} and found["gt_boxes"].tolist() == [[0, 0, 9, 2, 0.5]]
    assert found["joints"][:, 0].tolist() == [6, 7, 8]


def test_orders_that_would_mislead():
    sample = {"image": noise(8, 9, 3)}
    with pytest.warns(RefoldWarning, match="counts that fill as real"):
        recipe({"pad": {"square": True}}, {"pad": {"emit": ["pixel_mask"]}}).apply(sample)
    with pytest.raises(UsageError, match="before `to_float`"):
        recipe({"to_float": {"range": [-1, 1]}}, {"color_jitter": {"brightness": 0.1}}).apply(sample)
    with pytest.raises(UsageError, match="has no pixels"):
        recipe({"resize": {"size": 4}}).apply({"image": sample["image"][:0]})
