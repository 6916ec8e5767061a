import gc
import json
import pickle
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold import DataError, Field, Loader, Mixture, RefoldWarning, UsageError
from refold.formats.rlds.tfrecord import TFRecordShard
from refold.loader.order import Order, permute
from refold.testing import make_dataset
from tests.formats.rlds import records
from tests.support import recipe, sample_folders, write_rlds

FIELDS = [Field("id", dtype="int64"), Field("image", "image", "uint8", (12, 16, 3), "png"), Field("action", shape=(2,))]
AUGMENTED = recipe(
    {"color_jitter": {"brightness": 0.4}},
    {"window": {"keys": ["image", "action"], "history": 1}},
    {"random_resized_crop": {"size": 8}},
)
SHUFFLES = [True, False, "block"]


def episodes(lengths, first=0):
    rng, starts = np.random.default_rng(first), np.cumsum([first, *lengths])
    ids = [np.arange(start, start + length) for start, length in zip(starts, lengths, strict=False)]
    return [
        {"id": i, "image": rng.integers(0, 255, (len(i), 12, 16, 3), np.uint8), "action": np.stack([i, -i], axis=1)}
        for i in ids
    ]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    made = episodes([30, 0, 1, 21, 19])
    return refold.open(write_rlds(tmp_path_factory.mktemp("loader"), FIELDS, {"train": made[:3], "val": made[3:]}))


def ids(loader):
    return [int(number) for batch in loader for number in batch["id"]]


@given(st.integers(1, 3000), st.integers(0, 9))
def test_the_permutation_is_one(count, key):
    assert sorted(permute(np.arange(count), count, key)) == list(range(count))


def test_the_permutation_is_even_and_has_not_changed():
    firsts = Counter(tuple(permute(np.arange(2), 5, key)) for key in range(2000))
    assert len(firsts) == 20 and all(60 < count < 140 for count in firsts.values())
    frozen = json.loads((Path(__file__).parents[1] / "frozen/loader_state_v1.json").read_text())
    for case in frozen:
        loader = Loader(make_dataset(FIELDS, episodes([71])), batch_size=8, **case["arguments"])
        loader.load_state_dict(case["state"])
        assert ids(loader) == case["rest"]


@given(st.integers(1, 200), st.sampled_from(SHUFFLES), st.integers(1, 5), st.integers(1, 40), st.integers(0, 3))
def test_ranks_get_equal_shares_and_no_sample_twice(count, shuffle, world_size, round_size, epoch):
    drawn = []
    for rank in range(world_size):
        order = Order([count], [1], count, shuffle, 0, rank, world_size, round_size)
        for start in range(0, order.per_rank, round_size):
            drawn += order.at(np.arange(start, min(start + round_size, order.per_rank)), epoch).frame.tolist()
    assert len(set(drawn)) == len(drawn) == count - count % world_size and set(drawn) <= set(range(count))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_each_pass_has_every_sample_once(dataset, shuffle):
    loader = Loader(dataset, batch_size=8, shuffle=shuffle, buffer_bytes=40_000)
    first, second = ids(loader), ids(loader)
    assert sorted(first) == sorted(second) == list(range(71)) and len(loader) == 9
    assert (first == second == sorted(first)) if shuffle is False else first != second
    assert shuffle is False or second != ids(
        Loader(dataset, batch_size=8, seed=1, shuffle=shuffle, buffer_bytes=40_000)
    )
    assert len(ids(Loader(dataset, batch_size=8, shuffle=shuffle, drop_last=True))) == 64


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_the_tail_that_ranks_leave_out_differs_each_pass(dataset, shuffle):
    ranks = [Loader(dataset, batch_size=8, shuffle=shuffle, rank=rank, world_size=3) for rank in range(3)]
    tails = [frozenset(range(71)).difference(*map(ids, ranks)) for _ in range(3)]
    assert len(set(tails)) == 3 and {len(tail) for tail in tails} == {2} and {len(loader) for loader in ranks} == {3}


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_batches_do_not_depend_on_the_workers_or_on_resuming(dataset, shuffle):
    def make(workers):
        return Loader(dataset, AUGMENTED, 16, 7, workers, shuffle=shuffle, buffer_bytes=30_000)

    loader, states = make(1), []
    expected = [[(batch, states.append(json.dumps(loader.state_dict())))[0] for batch in loader] for _ in range(2)]
    for workers in (0, 2, 8):
        np.testing.assert_equal(list(make(workers)), expected[0])
    for done, state in enumerate(states[:5], 1):
        resumed = make(2)
        resumed.load_state_dict(json.loads(state))
        np.testing.assert_equal([list(resumed), list(resumed)], [expected[0][done:], expected[1]])
    assert len(states[0]) < 300
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(make(2)))), expected[0])


def test_resuming_reads_only_what_is_left(dataset):
    seen = []
    spy = recipe({"map": {"keys": "id", "function": lambda number: seen.append(int(number)) or number}})
    loader = Loader(dataset, spy, 8)
    loader.load_state_dict({**loader.state_dict(), "batches": 7})
    seen.clear()
    assert sorted(ids(loader)) == sorted(seen) and len(seen) == 15
    with pytest.raises(UsageError, match="saved with batch_size 8, and this loader has 4"):
        Loader(dataset, spy, 4).load_state_dict(loader.state_dict())


def test_a_window_shares_its_draws_which_differ_by_sample_and_pass():
    still = make_dataset(FIELDS, [{**episodes([4])[0], "image": [episodes([1])[0]["image"][0]] * 4}])
    loader = Loader(still, AUGMENTED, 4, shuffle=False)
    images = np.concatenate([batch["image"] for _ in range(2) for batch in loader])
    np.testing.assert_array_equal(images[:, 0], images[:, 1])
    assert len({image.tobytes() for image in images}) == 8


@pytest.mark.parametrize("name", sample_folders("features.json", "rlds", "rlds-schemas"))
def test_frames_read_through_the_index_are_those_of_the_whole_record(samples, name):
    dataset = refold.open(samples / "data" / name)
    rng = np.random.default_rng(0)
    for span in dataset.spans:
        for index, length in list(enumerate(dataset.reader.lengths(span)))[:3]:
            sought, whole = dataset.reader.seek(span.split, index), dataset.reader.episode(span.split, index)
            assert len(sought) == len(whole) == length
            frames = rng.integers(0, length, 3) if length else np.arange(0)
            for key in whole:
                np.testing.assert_equal(sought.take(frames)[key], whole.take(frames)[key], key)


def test_a_second_loader_does_not_scan_unless_a_shard_has_changed(tmp_path, monkeypatch):
    source = write_rlds(tmp_path, FIELDS, episodes([3, 4]))
    Loader(refold.open(source))
    with monkeypatch.context() as patch:
        patch.delattr(TFRecordShard, "read")
        assert len(ids(Loader(refold.open(source), recipe({"filter": {"where": "id", "frames": "all"}})))) == 4
    records.edit_example(records.shards(source)[0], 0, lambda lists: lists.update({"steps/id": ("int", [500, 1, 2])}))
    assert ids(Loader(refold.open(source), shuffle=False)) == [500, *range(1, 7)]


@pytest.mark.parametrize("steps", [[], [{"resize": {"size": 4}}], [{"window": {"keys": "image", "future": 2}}]])
def test_a_workers_error_names_the_episode_and_the_frame(tmp_path, steps):
    source = write_rlds(tmp_path, FIELDS, episodes([3, 4]))
    records.edit_example(records.shards(source)[0], 1, lambda lists: lists["steps/image"][1].__setitem__(2, b"bad"))
    with pytest.raises(DataError, match="episode 1, .*field 'image', frame 2: the image is corrupt"):
        list(Loader(refold.open(source), recipe(*steps), 7, workers=2))
    with pytest.raises(DataError, match=r"episode 1, step 1 \(cast\), field 'action', frame 0"):
        list(
            Loader(
                refold.open(source, "train[1:]"),
                recipe({"cast": {"keys": "action", "dtype": "uint8"}}),
                4,
                shuffle=False,
            )
        )


def test_leaving_a_loop_early_leaks_nothing_and_the_next_is_a_whole_pass(dataset):
    def held():
        return threading.active_count(), len(list(Path("/dev/fd").iterdir()))

    loader = Loader(dataset, AUGMENTED, 2, workers=4)
    gc.collect()
    before = held()
    for _ in loader:
        assert held() > before
        break
    assert held() == before and len(ids(loader)) == 71


def test_an_empty_padding_image_is_black_and_masked():
    fields = FIELDS[1:2]
    (batch,) = Loader(make_dataset(fields, [{"image": [np.ones((12, 16, 3), np.uint8), None]}]), None, 2, shuffle=False)
    assert batch["image"].max(axis=(1, 2, 3)).tolist() == [1, 0] and batch["image_mask"].tolist() == [True, False]


def test_a_batch_step_sees_the_whole_batch():
    field = Field("image", "image", "uint8", (None, None, 3))
    unequal = make_dataset([field], [{"image": [np.ones((side, 4, 3), np.uint8) for side in range(1, 41)]}])
    batches = Loader(unequal, recipe({"pad": {"multiple_of": 1}}, "to_float"), 36, shuffle=False)
    assert [batch["image"].shape for batch in batches] == [(36, 36, 4, 3), (4, 40, 4, 3)]


def test_the_map_style_dataset_has_the_loaders_samples(dataset):
    loader = Loader(dataset, AUGMENTED, 5, seed=2)
    batch = next(iter(loader))
    np.testing.assert_equal(loader.samples()[batch["id"]], batch)
    np.testing.assert_equal(loader.samples()[batch["id"][3]], {key: values[3] for key, values in batch.items()})
    assert len(loader.samples()) == 71


WHOLE = [{"resize": {"size": 8}}, {"normalize": "action"}, {"window": {"keys": "action", "future": 2}}, "random_flip"]
REPAIRS = {"prepare": ["flip_channels", {"filter": {"length": {"min": 2}}}]}


def test_steps_that_a_rewrite_applied_are_not_run_again(dataset, tmp_path):
    unfitted = recipe(*WHOLE, **REPAIRS)
    fitted = unfitted.fit(dataset)
    refold.rewrite(dataset, tmp_path, unfitted)
    expected, stored = list(Loader(dataset, fitted, 16)), refold.open(tmp_path)
    for given_recipe in (fitted, unfitted, unfitted.fit(stored)):
        loader = Loader(stored, given_recipe, 16)
        np.testing.assert_equal(list(loader), expected)
        assert loader.recipe == fitted and loader.recipe.apply({"image": dataset[0]["image"][0]})[0]["image"].shape == (
            8,
            8,
            3,
        )
    np.testing.assert_allclose(
        fitted.invert({"action": expected[0]["action"]})["action"][:, 0, 0], expected[0]["id"], atol=1e-4
    )
    with pytest.raises(UsageError, match="not fitted"):
        Loader(dataset, unfitted)
    with pytest.raises(UsageError, match="with other fitted state"):
        Loader(stored, unfitted.fit(refold.open(dataset.reader.folder, "val")))
    with pytest.raises(UsageError, match="would not undo"):
        recipe(WHOLE[0], {"normalize": {"keys": "action", "method": "min_max"}}, **REPAIRS).fit(stored)


@pytest.fixture
def mixture():
    wrist = FIELDS[1].replace(key="wrist")
    two_cameras = make_dataset([*FIELDS, wrist], [{**e, "wrist": e["image"]} for e in episodes([10, 10])])
    other = make_dataset(
        [*FIELDS[:2], Field("command", shape=(2,)), Field("reward")],
        [{**e, "command": e["action"], "reward": e["id"]} for e in episodes([50], first=1000)],
    )
    return Mixture({"a": (two_cameras, 3, None), "b": (other, 1, [{"rename": {"command": "action"}}])}, draws=40)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_mixture_draws_by_weight_and_goes_through_each_source(mixture, shuffle):
    with pytest.warns(RefoldWarning, match="not every source has reward"):
        loader = Loader(mixture, batch_size=8, shuffle=shuffle)
    passes = [ids(loader) for _ in range(10)]
    assert all(sum(number < 1000 for number in one) == 30 and len(one) == 40 for one in passes)
    assert Counter(np.ravel(passes)) == {**dict.fromkeys(range(20), 15), **dict.fromkeys(range(1000, 1050), 2)}


def test_each_source_has_its_own_statistics_and_its_absent_cameras_masked(mixture, tmp_path):
    recipe({"resize": {"keys": ["image", "wrist"], "size": 4}}, {"normalize": "action"}).fit(mixture).save(
        tmp_path / "r.json"
    )
    fitted = refold.Recipe.load(tmp_path / "r.json")
    (batch,) = Loader(mixture, fitted, 40)
    of_a = np.array(batch["source"]) == "a"
    assert (
        (of_a == (batch["id"] < 1000)).all() and (batch["wrist_mask"] == of_a).all() and not batch["wrist"][~of_a].any()
    )
    expected = np.where(of_a, (batch["id"] - 9.5) / np.std(range(20)), (batch["id"] - 1024.5) / np.std(range(50)))
    np.testing.assert_allclose(batch["action"][:, 0], expected, atol=1e-5)

    seen = {"image": np.ones((12, 16, 3), np.uint8)}
    inputs, trace = fitted.apply(seen, source="b")
    assert inputs["wrist"].shape == (4, 4, 3) and not inputs["wrist_mask"]
    assert fitted.invert({"action": np.zeros(2)}, trace)["action"].tolist() == [1024.5, -1024.5]
    for guess in (lambda: fitted.apply(seen), lambda: fitted.invert({"action": np.zeros(2)})):
        with pytest.raises(UsageError, match="Say which with `source=`"):
            guess()
    changed = Mixture(
        {
            **{n: s[:2] for n, s in mixture.sources.items()},
            "b": (mixture.sources["b"].dataset, 1, [{"copy": {"command": "action"}}]),
        }
    )
    with pytest.raises(UsageError, match="source 'b'.*other `prepare` steps"):
        Loader(changed, fitted)


def test_sources_that_disagree_in_shape_are_refused():
    sources = {name: (make_dataset([Field("action", shape=(width,))]), 1) for name, width in (("a", 7), ("b", 8))}
    with pytest.raises(UsageError, match=r"'action' is array float32 \(7\) in 'a'.*`pad_dims`"):
        Loader(Mixture(sources))
    padded = recipe({"pad_dims": {"keys": "action", "width": 8}})
    assert next(iter(Loader(Mixture(sources), padded, 4)))["action"].shape == (4, 8)


def test_a_rewrite_that_also_converted_is_loaded_and_inverted_under_the_recipes_keys(cli, tmp_path):
    source = make_dataset()
    fitted = recipe({"normalize": "observation/state"}, {"window": {"keys": "observation/state", "history": 1}}).fit(
        source
    )
    refold.rewrite(write_rlds(tmp_path / "in"), tmp_path / "out", fitted, to="lerobot", fps=10, images=True)
    found, expected = (list(Loader(data, fitted, 4)) for data in (refold.open(tmp_path / "out"), source))
    np.testing.assert_equal(found, expected)
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    np.testing.assert_allclose(
        refold.open(tmp_path / "back")[0]["observation/state"], source[0]["observation/state"], atol=1e-5
    )


def test_numbers_are_never_normalised_twice_unnoticed(dataset, tmp_path):
    normalize = {"normalize": "action"}
    refold.rewrite(dataset, tmp_path / "once", recipe(normalize))
    with pytest.warns(RefoldWarning, match="a second time"):
        refold.rewrite(tmp_path / "once", tmp_path / "twice", recipe(normalize))
    for name, steps in (("once", [WHOLE[2], normalize]), ("twice", [normalize])):
        with pytest.raises(UsageError, match="would not undo"):
            recipe(*steps).fit(refold.open(tmp_path / name))


def test_a_mixture_of_rewrites_with_unequal_cameras_keeps_their_statistics(mixture, tmp_path):
    steps = recipe({"normalize": "id"})
    for name, source in mixture.sources.items():
        refold.rewrite(source.dataset, tmp_path / name, steps, to="rlds")
    stored = Mixture({name: refold.open(tmp_path / name) for name in "ab"})
    fitted = steps.fit(stored)
    assert "wrist_mask" in next(iter(Loader(stored, fitted)))
    assert fitted.invert({"id": 0.0}, source="b")["id"] in (1024, 1025)


def test_remembered_statistics_do_not_serve_a_source_with_steps_of_its_own(dataset, tmp_path):
    steps = recipe(WHOLE[2], {"normalize": "action"})
    refold.rewrite(dataset, tmp_path, steps)
    with pytest.raises(UsageError, match="not fitted"):
        Loader(Mixture({"a": (refold.open(tmp_path), 1, [{"filter": {"episodes": [0]}}])}), steps)


def test_a_shard_that_is_replaced_under_a_loader_is_an_error(tmp_path):
    loader = Loader(refold.open(write_rlds(tmp_path, FIELDS, episodes([3]))))
    refold.rewrite(make_dataset(FIELDS, episodes([9])), tmp_path, to="rlds", overwrite=True)
    with pytest.raises(DataError, match="has changed since"):
        list(loader)


def test_the_usual_loop_with_set_epoch_resumes(dataset):
    loader = Loader(dataset, batch_size=8)
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "batches": 6})
    assert [(loader.set_epoch(epoch), len(list(loader)))[1] for epoch in (2, 3, 3)] == [3, 9, 9]


def test_a_weight_that_does_not_divide_an_epoch_evens_out_over_epochs(mixture):
    loader = Loader(Mixture({"a": (mixture.sources["a"].dataset, 3), "b": (mixture.sources["b"].dataset, 1)}, draws=10))
    assert sum(number >= 1000 for _ in range(20) for number in ids(loader)) == 50


def test_an_applied_delta_is_not_taken_again_and_a_table_has_no_windows(tmp_path):
    steps = [{"select": ["action", "observation/state"]}, {"delta": "action"}]
    refold.rewrite(make_dataset(), tmp_path / "rlds", recipe(steps[1]), to="rlds")
    stored = refold.open(tmp_path / "rlds")
    np.testing.assert_equal(list(Loader(stored, recipe(*steps))), list(Loader(make_dataset(), recipe(*steps))))
    with pytest.raises(UsageError, match="action would get it twice"):
        Loader(stored, recipe("flip_channels", steps[1]))
    refold.rewrite(make_dataset(), tmp_path / "table", recipe(steps[0]), to="parquet")
    with pytest.raises(UsageError, match="no neighbours"):
        Loader(refold.open(tmp_path / "table"), recipe(steps[0], WHOLE[2]))


def test_an_iterator_that_is_never_advanced_leaves_the_position_alone(dataset):
    loader = Loader(dataset, batch_size=8)
    loader.load_state_dict({**loader.state_dict(), "batches": 6})
    iter(loader)
    assert len(list(loader)) == 3
