"""What stored data has been through is applied once: by the rewrite, or by the loader, and always on the robot."""

import json
import os
import random
import warnings

import numpy as np
import pytest

import refold
from refold import Field, Loader, RefoldWarning, UsageError
from refold.engines.threads import Threads
from refold.rewriting.invert import plan_inversion
from refold.rewriting.rewrite import run_job
from refold.storage import as_location
from refold.testing import make_dataset
from tests.support import recipe

IMAGE, STATE = "observation/image", "observation/state"
FIELDS = [Field(IMAGE, "image", "uint8", (4, 6, 3), "png"), Field(STATE, shape=(2,)), Field("action", shape=(2,))]
NORMALIZE, ROTATE = {"normalize": ["action"]}, {"rotate": {"degrees": 180}}
SELECT, TRIM = {"select": [IMAGE, "action", STATE]}, {"trim": {"start": 1}}
BINARIZE = {"binarize": {"keys": "action", "dims": [1], "flip": True}}
INVERTIBLE = [NORMALIZE, {"normalize": [STATE]}, {"delta": ["action"]}, ROTATE, "flip_channels"]
STEPS = [*INVERTIBLE, BINARIZE, TRIM, {"subsample": {"every": 2}}, {"filter": {"length": {"min": 1}}}]


def recording(seed=0):
    rng = np.random.default_rng(seed)
    vectors = {key: rng.normal(3, 1, (2, 24, 2)) for key in (STATE, "action")}
    pictures = rng.integers(0, 256, (2, 24, 4, 6, 3), np.uint8)
    return make_dataset(FIELDS, [{IMAGE: pictures[n], **{k: v[n] for k, v in vectors.items()}} for n in range(2)])


def rewrite(source, dest, *steps, **options):
    refold.rewrite(source, dest, recipe(*steps), workers=1, **{"to": "rlds", **options})
    return refold.open(dest)


def invert(dataset, dest):
    run_job(plan_inversion(dataset, as_location(dest), None, False).job, Threads(1), False, None)
    return refold.open(dest)


def samples(dataset, fitted):
    (batch,) = Loader(dataset, fitted, 1000, shuffle=False, workers=1)
    return {field.key: batch[field.key] for field in FIELDS}


def assert_close(found, expected, context=""):
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=2e-4, err_msg=f"{key} {context}")


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_gives_what_its_steps_give_on_the_raw_data_or_is_refused(seed, tmp_path):
    """`stack` is the test's own account of what is in force, and the truth is those steps run on the raw data."""
    rng, raw = random.Random(seed), recording()
    stored, stack, copies = raw, [], 1
    for number in range(rng.randint(1, 4)):
        move, dest = rng.choice(["rewrite", "rewrite", "invert", "merge"]), tmp_path / str(number)
        if move == "invert" and stack and all(step in INVERTIBLE for step in stack[-1]):
            stored = invert(stored, dest)
            stack.pop()
        elif move == "merge" and stack and copies == 1:
            stored, copies = rewrite([stored, stored], dest), 2
        else:
            stack.append(rng.sample(STEPS, rng.randint(1, 2)))
            stored = rewrite(stored, dest, *stack[-1])
    applied = [step for steps in stack for step in steps]
    whole = [*applied, *rng.sample(STEPS, rng.randint(0, 1))]
    for steps in (whole, [SELECT, *whole], whole[1:] or [SELECT], rng.sample(STEPS, 2)):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            try:
                fitted = recipe(*steps).fit(stored)
                found = samples(stored, fitted)
            except UsageError:
                assert steps[-len(whole) :] != whole, "refused needlessly"
                continue
        if any("on a robot" in str(each.message) for each in told):
            assert steps[-len(whole) :] != whole
            continue
        # Steps that only choose frames need not be in the recipe. They show in which samples there are.
        if steps[-len(whole) :] == whole:
            truth = samples(raw, recipe(*steps).fit(raw))
            assert_close(found, {key: np.concatenate([values] * copies) for key, values in truth.items()}, steps)
        served, _ = fitted.apply_batch([episode.frame(t) for episode in raw for t in range(len(episode))])
        flat = np.concatenate([served[field.key].reshape(48, -1) for field in FIELDS], axis=1)
        for row in np.concatenate([found[field.key].reshape(len(found["action"]), -1) for field in FIELDS], axis=1):
            assert np.abs(flat - row).max(axis=1).min() < 2e-4, f"no raw frame is served as it was trained: {steps}"


def test_an_inversion_leaves_what_it_could_not_undo_on_record(tmp_path):
    back = invert(rewrite(recording(), tmp_path / "out", TRIM, NORMALIZE, BINARIZE, ROTATE), tmp_path / "back")
    with pytest.raises(UsageError, match="action would get it twice"):
        recipe(NORMALIZE).fit(back)
    back = invert(rewrite(recording(), tmp_path / "trimmed", TRIM, ROTATE), tmp_path / "upright")
    assert_close(samples(back, recipe(TRIM, ROTATE)), {IMAGE: samples(recording(), recipe(TRIM, ROTATE))[IMAGE]})


def test_an_earlier_rewrite_is_not_undone_on_values_that_a_later_one_changed_for_good(tmp_path):
    scaled = rewrite(recording(), tmp_path / "scaled", NORMALIZE)
    back = invert(rewrite(scaled, tmp_path / "out", BINARIZE, ROTATE), tmp_path / "back")
    with pytest.raises(UsageError, match="its change to action stays"):
        invert(back, tmp_path / "further")


def test_a_step_is_known_under_a_new_key_and_in_another_format(tmp_path):
    stored = rewrite(recording(), tmp_path / "out", {"normalize": [STATE]}, to="lerobot", fps=10, images=True)
    turned = rewrite(stored, tmp_path / "turned", ROTATE, to=None)
    with pytest.raises(UsageError, match="joints would get it twice"):
        recipe({"rename": {"observation.state": "joints"}}, {"normalize": ["joints"]}).fit(turned)
    both = recipe({"normalize": [STATE]}, ROTATE)
    assert_close(samples(turned, both), samples(recording(), both.fit(recording())))


def test_a_merge_of_differently_made_datasets_remembers_each(tmp_path):
    parts = [rewrite(recording(seed), tmp_path / str(seed), NORMALIZE) for seed in (0, 1)]
    with pytest.warns(RefoldWarning, match="different fits.*action may not mean the same"):
        merged = rewrite(parts, tmp_path / "merged")
    with pytest.raises(UsageError, match="action would get it twice"):
        recipe(NORMALIZE).fit(merged)
    with pytest.raises(UsageError, match="Invert each before merging"):
        invert(merged, tmp_path / "back")


def test_a_repeat_that_changes_nothing_is_no_fault(tmp_path):
    steps = [{"resize": {"size": 8}}, {"filter": {"length": {"min": 1}}}]
    stored = rewrite(recording(), tmp_path / "out", *steps)
    assert len(samples(stored, recipe("flip_channels", *steps))["action"]) == 48


def test_a_saved_recipe_tells_the_robot_what_it_misses(tmp_path):
    recipe(NORMALIZE).fit(rewrite(recording(), tmp_path / "out", ROTATE)).save(tmp_path / "fitted.json")
    with pytest.warns(RefoldWarning, match=f"rewritten with rotate of {IMAGE}"):
        refold.Recipe.load(tmp_path / "fitted.json").apply(recording()[0].frame(0))


def test_a_finished_output_is_not_reused_after_an_edit_that_keeps_sizes_and_times(tmp_path):
    rewrite(recording(), tmp_path / "source")
    info = tmp_path / "source/dataset_info.json"
    stated, written = json.loads(info.read_text()), info.stat()
    for middle in "ab":
        info.write_text(json.dumps({**stated, "description": " " * 5000 + middle + " " * 5000}))
        os.utime(info, ns=(written.st_atime_ns, written.st_mtime_ns))
        if middle == "a":
            refold.rewrite(tmp_path / "source", tmp_path / "out")
    with pytest.raises(UsageError, match="older than its source's metadata"):
        refold.rewrite(tmp_path / "source", tmp_path / "out")


def test_an_output_is_not_reused_for_another_way_of_reading(tmp_path):
    (tmp_path / "log.csv").write_text("weight\n4.5\n-999\n")
    refold.rewrite(tmp_path / "log.csv", tmp_path / "out")
    with pytest.raises(UsageError, match="another job"):
        refold.rewrite(refold.open(tmp_path / "log.csv", missing="-999"), tmp_path / "out")


def test_a_check_skips_the_applied_steps_too(cli, tmp_path):
    steps = recipe({"normalize": {"keys": "action", "method": "min_max", "clip": True}}).fit(recording())
    steps.save(tmp_path / "fitted.json")
    refold.rewrite(recording(), tmp_path / "out", steps, to="rlds")
    assert "values-clipped" not in cli("check", tmp_path / "out", "--recipe", tmp_path / "fitted.json", "--json").out


@pytest.mark.parametrize(
    "step", [{"concat": {"keys": ["arm/*"], "into": "joints", "keep": True}}, {"trim": {"idle": ["arm/*"]}}]
)
def test_a_selection_that_would_have_changed_an_applied_step_is_not_passed_over(step, tmp_path):
    raw = make_dataset([Field(key, shape=(2,)) for key in ("arm/left", "arm/right", "arm/spare")])
    stored = rewrite(raw, tmp_path / "out", step)
    with pytest.raises(UsageError):
        recipe({"drop": ["arm/spare"]}, step).fit(stored)


def as_first_released(folder, delta):
    """Make the record say what that release's would: no roles, and no need for `state_dims`."""
    record = json.loads((folder / "refold.json").read_text())
    (entry,) = record["history"]
    entry["recipe"]["transforms"] = [{"delta": delta}]
    for field in entry["source"]["schema"]["fields"].values():
        del field["role"]
    (folder / "refold.json").write_text(json.dumps(record))
    return refold.open(folder)


@pytest.mark.filterwarnings("ignore::refold.RefoldWarning")
def test_a_delta_of_the_first_release_stays_paired_by_position(tmp_path):
    raw = make_dataset([Field("action", shape=(2,), names=("a", "b")), Field(STATE, shape=(2,), names=("b", "a"))])
    by_position = {"delta": {"keys": ["action"], "state_dims": [0, 1]}}
    rewrite(raw, tmp_path / "out", by_position)
    stored = as_first_released(tmp_path / "out", {"keys": ["action"]})
    np.testing.assert_allclose(invert(stored, tmp_path / "back")[0]["action"], raw[0]["action"], atol=1e-5)
    with pytest.raises(UsageError, match=r"state_dims: \[0, 1\].*action would get it twice"):
        recipe({"delta": ["action"]}).fit(stored)
    (batch,) = Loader(stored, recipe(by_position), 1000, shuffle=False, workers=1)
    np.testing.assert_allclose(batch["action"], np.concatenate([e["action"] - e[STATE] for e in raw]), atol=1e-5)
