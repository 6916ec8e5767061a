"""What the loader keeps on disk never changes a batch, whatever happens to the source or to the cache."""

import errno
import gc
import importlib
import os
import pickle
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

import refold
from refold import DataError, Field, Loader, Mixture, RefoldWarning
from refold.formats.lerobot import bookkeeping, reader, rows
from refold.loader import cells, flat, pictures, user_code
from refold.loader.episodes import ByEpisode
from refold.rewriting.merging import merge
from refold.testing import make_dataset
from tests import far
from tests.numbered import FRONT, number_in, write_numbered
from tests.support import recipe, write_rlds

FIELDS = [
    Field("image", "image", "uint8", (24, 32, 3), "jpeg"),
    Field("depth", "depth", "uint16", (24, 32, 1), "png"),
    Field("action", shape=(2,)),
    Field("task", "text", "string"),
]
LENGTHS = (7, 1, 12)
RESIZE, CROP = {"resize": {"size": 16}}, {"random_resized_crop": {"scale": [0.5, 1]}}
STEPS = [
    RESIZE,
    CROP,
    {"resize": {"size": [12, 20], "fit": "pad"}},
    {"crop": {"area": 0.7}},
    "random_flip",
    {"color_jitter": {"brightness": 0.3}},
    {"window": {"keys": ["image", "depth", "action"], "history": 1}},
    {"window": {"keys": ["image", "depth"], "future": 2, "pad": "zero"}},
    {"goal_frame": {"keys": ["image"]}},
    {"copy": {"image": "second"}},
    "flip_channels",
]


def episodes(seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "image": [None if t == 3 else rng.integers(0, 256, (24, 32, 3), np.uint8) for t in range(length)],
            "depth": [None if t == 3 else rng.integers(1, 999, (24, 32, 1), np.uint16) for t in range(length)],
            "action": rng.normal(size=(length, 2)),
            "task": [f"task {length + t // 4}" for t in range(length)],
        }
        for length in LENGTHS
    ]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(pictures, "_BLOCK_BYTES", 6 * 16 * 16 * 3)
    monkeypatch.setattr(flat, "_WORTH_KEEPING_BYTES", 0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_rlds(tmp_path_factory.mktemp("source"), FIELDS, episodes())


@pytest.fixture
def reads(monkeypatch):
    """The keys that are read from the source's episodes for a batch or for the picture cache."""
    keys, read = [], ByEpisode.read
    monkeypatch.setattr(ByEpisode, "read", lambda self, *rest: keys.append(self.field.key) or read(self, *rest))
    return keys


def batches(source, *steps, **options):
    dataset = source if isinstance(source, refold.Dataset | Mixture) else refold.open(source)
    return list(Loader(dataset, recipe(*steps), 8, **options))


def blocks(cache):
    return sorted(file for file in cache.glob("pictures/*/*") if file.name.isdigit())


@pytest.mark.parametrize("seed", range(40))
def test_batches_are_the_same_with_the_cache_and_without(source, tmp_path, seed):
    rng = random.Random(seed)
    steps = [*rng.sample([{"trim": {"start": 1}}, RESIZE], rng.randint(0, 2)), *rng.sample(STEPS, rng.randint(1, 4))]
    steps += rng.sample([{"to_float": {"channels_first": True}}], rng.randint(0, 1))
    steps = [{"filter": {"episodes": [1], "exclude": True}}] * (seed % 2) + steps
    gapless = [{key: values[4:] for key, values in own.items()} for own in episodes()[::2]]
    dataset = make_dataset(FIELDS, gapless) if "goal_frame" in str(steps) else refold.open(source)
    training = seed % 4 > 0
    expected = batches(dataset, *steps, training=training)
    np.testing.assert_equal(batches(dataset, *steps, training=training, cache=tmp_path), expected, err_msg=str(steps))


def test_it_keeps_resized_bytes_by_frame_and_a_later_run_decodes_nothing(tmp_path, reads, capsys):
    source = write_rlds(tmp_path / "in", FIELDS, [{key: values[4:] for key, values in episodes()[2].items()}])
    steps = [{"drop": "depth"}, {"window": {"keys": "image", "history": 2}}, RESIZE, CROP, "to_float"]
    first = batches(source, *steps, cache=tmp_path)
    assert sum(file.stat().st_size for file in blocks(tmp_path)) == 8 * (16 * 16 * 3 + 1)
    assert "Caching 6.2 kB of image" in capsys.readouterr().err
    reads.clear()
    loader = pickle.loads(pickle.dumps(Loader(refold.open(source), recipe(*steps), 8, cache=tmp_path)))
    np.testing.assert_equal(list(loader), first)
    assert not reads and not capsys.readouterr().err


def test_numbers_and_text_are_gathered_without_opening_an_episode(source, reads):
    steps = [{"select": ["action", "task"]}, {"window": {"keys": "action", "history": 1, "future": 2}}]
    found = batches(Mixture({"a": refold.open(source), "b": make_dataset(FIELDS, episodes(1))}), *steps, shuffle=False)
    given = [*episodes(), *episodes(1)]
    expected = [
        e["action"][np.clip([t - 1, t, t + 1], 0, len(e["task"]) - 1)] for e in given for t in range(len(e["task"]))
    ]
    np.testing.assert_equal(np.concatenate([batch["action"] for batch in found]), np.float32(expected))
    assert [task for batch in found for task in batch["task"]] == [task for e in given for task in e["task"]]
    assert not reads


def test_a_tables_missing_cells_stay_missing(tmp_path):
    (tmp_path / "pets.csv").write_text("age,kind\n3,cat\n,cat\n11,\n")
    (batch,) = batches(tmp_path / "pets.csv", shuffle=False)
    np.testing.assert_equal(batch, {"age": [3, 0, 11], "age_mask": [True, False, True], "kind": ["cat", "cat", None]})


def test_an_edited_source_or_another_recipe_is_never_served_the_old_values(tmp_path):
    for seed in (0, 1):
        refold.rewrite(make_dataset(FIELDS, episodes(seed)), tmp_path / "in", to="rlds", overwrite=True)
        for step in (RESIZE, {"resize": {"size": 16, "interpolation": "nearest"}}):
            np.testing.assert_equal(batches(tmp_path / "in", step, cache=tmp_path), batches(tmp_path / "in", step))
        assert len(list(tmp_path.glob("pictures/*"))) == 4, "two recipes of two pictures, and none of the old source"


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tmp_path):
    table = tmp_path / "log.csv"
    for value in (1, 2):
        table.write_text(f"weight\n{value}\n")
        os.utime(table, (1e9, 1e9))
        assert batches(table, cache=tmp_path / "cache")[0]["weight"] == [value]


def test_data_in_memory_leaves_nothing_for_a_later_run(tmp_path):
    for seed in (0, 1):
        dataset = make_dataset(FIELDS, episodes(seed))
        np.testing.assert_equal(batches(dataset, RESIZE, cache=tmp_path), batches(dataset, RESIZE))
    gc.collect()
    assert not blocks(tmp_path)


def test_a_cut_file_is_not_used_and_is_made_again(source, tmp_path):
    loader = Loader(refold.open(source), recipe(RESIZE), 8, cache=tmp_path)
    sizes = {file: file.stat().st_size for file in blocks(tmp_path)}
    for file, size in sizes.items():
        os.truncate(file, size // 2)
    np.testing.assert_equal(list(loader), batches(source, RESIZE))
    for file in tmp_path.glob("columns/*/*"):
        os.truncate(file, file.stat().st_size // 2)
    np.testing.assert_equal(batches(source, RESIZE, cache=tmp_path), batches(source, RESIZE))
    assert {file: file.stat().st_size for file in sizes} == sizes


def test_past_its_size_it_keeps_what_fits(source, tmp_path):
    with pytest.warns(RefoldWarning, match="The rest are decoded in every epoch"):
        found = batches(source, RESIZE, cache=tmp_path, cache_bytes=10_000)
    assert 5_000 < sum(file.stat().st_size for file in blocks(tmp_path)) <= 10_000
    np.testing.assert_equal(found, batches(source, RESIZE))


@pytest.mark.parametrize("room", [0, 9])
def test_a_full_disk_only_makes_it_slower(source, tmp_path, monkeypatch, room):
    expected, left = batches(source, RESIZE), iter(range(room))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.warns(RefoldWarning, match="No space left"):
        np.testing.assert_equal(batches(source, RESIZE, cache=tmp_path), expected)
    assert not list(tmp_path.rglob("*.part"))


def test_with_no_folder_to_write_to_it_says_that_it_is_slower(source, tmp_path, monkeypatch):
    expected = batches(source, {"select": "action"})
    (tmp_path / "file").touch()
    monkeypatch.setenv("REFOLD_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file"))
    with pytest.warns(RefoldWarning, match="many times slower"):
        np.testing.assert_equal(batches(source, {"select": "action"}), expected)


FILL = """
import os, signal, sys, refold
from refold.loader import pictures
pictures._BLOCK_BYTES, calls, decoded = 6 * 16 * 16 * 3, iter(range(int(sys.argv[3]))), pictures.resolve
pictures.resolve = lambda picture: decoded(picture) if next(calls, None) is not None else os.kill(os.getpid(), 9)
refold.Loader(refold.open(sys.argv[1]), refold.Recipe.from_dict([{"resize": {"size": 16}}]), cache=sys.argv[2])
"""


@pytest.mark.slow
def test_a_kill_while_filling_and_two_processes_at_once(source, tmp_path, capsys):
    def start(pictures_before_the_kill):
        return subprocess.Popen([sys.executable, "-c", FILL, source, tmp_path, str(pictures_before_the_kill)])

    assert start(20).wait() == -signal.SIGKILL and list(tmp_path.rglob("*.part"))
    assert [process.wait() for process in [start(99), start(99)]] == [0, 0]
    np.testing.assert_equal(batches(source, RESIZE, cache=tmp_path), batches(source, RESIZE))
    assert "Caching" not in capsys.readouterr().err and not list(tmp_path.rglob("*.part"))


def test_the_command_lists_and_clears_only_what_refold_keeps(cli, source, tmp_path):
    batches(source, RESIZE, cache=tmp_path)
    (tmp_path / "pictures/holiday").mkdir()
    listed = cli("cache", "--folder", tmp_path).out
    assert str(source) in listed and "image, image uint8 (16, 16, 3)" in listed and "action, task" in listed
    assert cli("cache", "clear", "--folder", tmp_path, "--source", "elsewhere").out.startswith("Removed 0 B")
    assert cli("cache", "clear", "--folder", tmp_path).status == 0
    assert [path.name for path in tmp_path.glob("*/*")] == ["holiday"]


def test_a_shuffle_over_more_video_than_the_readers_caches_hold_parses_no_file_for_each_sample(tmp_path, monkeypatch):
    source = refold.open(write_numbered(tmp_path, [6] * 12, rollovers={FRONT: [4, 8]}))
    monkeypatch.setattr(reader, "_FRAMES_WORTH_PAGING", 0)
    monkeypatch.setattr(reader.LeRobotReader._tracks, "most_bytes", 3 * 4096)
    monkeypatch.setattr("refold.loader.episodes._EPISODES_KEPT_OPEN", 1)
    loader, calls = Loader(source, recipe({"select": [FRONT, "number"]}), 8, workers=1), []
    read_track, open_rows = reader.read_track, rows.Rows.file
    monkeypatch.setattr(reader, "read_track", lambda *given: calls.append("index") or read_track(*given))
    monkeypatch.setattr(rows.Rows, "file", lambda *given: calls.append("rows") or open_rows(*given))
    for batch in loader:
        assert [number_in(picture) for picture in batch[FRONT]] == batch["number"].tolist()
    assert calls.count("index") <= 2 * 3 and "rows" not in calls


def test_merges_of_other_episodes_of_the_same_sources_are_told_apart_and_evict_nothing(source, tmp_path):
    def merged(first, second):
        return merge([refold.open(source, first), refold.open(source, second)])

    batches(source, RESIZE, cache=tmp_path)
    alone = blocks(tmp_path)
    for splits in [("train[:1]", "train[2:]"), ("train[2:]", "train[:1]")]:
        np.testing.assert_equal(batches(merged(*splits), RESIZE, cache=tmp_path), batches(merged(*splits), RESIZE))
        tasks = [task for batch in batches(merged(*splits), shuffle=False) for task in batch["task"]]
        assert tasks == [task for episode in merged(*splits) for task in episode["task"]]
    assert set(alone) < set(blocks(tmp_path))


def test_a_registered_closure_is_not_served_what_another_gave(source, tmp_path):
    for level in (1, 2):
        refold.register("paint")(lambda image, level=level: np.full_like(image, level))
        found = batches(source, {"map": {"keys": "image", "function": "paint"}}, cache=tmp_path)
        assert found[0]["image"].max() == level


def test_a_plugins_helpers_and_constants_count_and_so_does_an_edit_while_it_runs(tmp_path, monkeypatch):
    (tmp_path / "own_step.py").write_text("from own_helper import helper\nLEVEL = 1\ndef step(): ...")
    (tmp_path / "own_helper.py").write_text("def helper(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_step")

    def after_a_restart():
        monkeypatch.setattr(user_code, "LOADED_AT_NS", time.time_ns() + 10**9)
        return user_code.user_code([module.step])

    assert user_code.user_code([module.step]) is None
    first = after_a_restart()
    assert first and after_a_restart() == first
    module.LEVEL = 2
    second = after_a_restart()
    (tmp_path / "own_helper.py").write_text("def helper(): return 1")
    assert first != second != after_a_restart()
    monkeypatch.setitem(sys.modules, "__main__", module)
    assert after_a_restart() is None


def test_copies_of_a_loader_share_what_is_cached_only_for_its_life(tmp_path, reads):
    gapless = [{key: values[4:] for key, values in episodes()[2].items()}]
    loader = Loader(make_dataset(FIELDS, gapless), recipe(RESIZE), 8, cache=tmp_path)
    expected, pickled = list(loader), pickle.dumps((loader, loader.samples()))
    reads.clear()
    copy, samples = pickle.loads(pickled)
    del loader
    gc.collect()
    copy.set_epoch(0)
    np.testing.assert_equal(list(copy), expected)
    assert samples[0]["image"].shape == (16, 16, 3) and not reads
    del copy, samples
    gc.collect()
    assert not list(tmp_path.glob("pictures/*"))


def test_what_a_killed_loader_kept_for_itself_is_removed_by_the_next(source, tmp_path):
    left = tmp_path / "pictures" / f"temporary-{'0' * 12}-{'0' * 24}"
    left.mkdir(parents=True)
    (left / "about.json").write_text("{}")
    batches(source, RESIZE, cache=tmp_path)
    assert not left.exists()


def test_a_warm_cache_repeats_the_warnings_about_the_data(tmp_path, monkeypatch):
    folder = write_numbered(tmp_path / "in", [3, 3])
    monkeypatch.setattr(bookkeeping, "faults_of_rows", lambda *_: ["is odd"])
    for _ in range(2):
        with pytest.warns(RefoldWarning) as heard:
            batches(folder, {"select": "number"})
        assert [str(each.message) for each in heard] == [f"episode {n} of in is odd." for n in (0, 1)]


def test_a_cache_inside_the_dataset_is_no_change_to_it(tmp_path, capsys):
    folder = write_numbered(tmp_path, [3])
    for is_first in (True, False):
        batches(folder, cache=folder / "cache")
        assert ("Caching" in capsys.readouterr().err) == is_first


def test_a_damaged_episode_fails_when_it_is_read_and_slows_no_other(reads):
    class Log(list):
        def __getitem__(self, index):
            if index == 1 and asked.append(index) is None and len(asked) > 1:
                raise DataError("it is unreadable.")
            return super().__getitem__(index)

    asked, dataset = [], refold.from_episodes(Log({"x": np.arange(3.0) + 3 * n} for n in range(3)))
    dataset[1]
    samples = Loader(dataset).samples()
    assert samples[[0, 2, 6, 8]]["x"].tolist() == [0, 2, 6, 8] and not reads
    with pytest.raises(DataError, match=r"episode 1.*unreadable"):
        samples[3]


@pytest.mark.parametrize("in_memory", [2, 99])
def test_any_number_of_texts_and_arrays_of_varying_shape_are_flat_too(tmp_path, monkeypatch, reads, in_memory):
    monkeypatch.setattr(cells, "_MOST_TEXTS_IN_MEMORY", in_memory)
    fields = [Field("points", dtype="int16", shape=(None, 3)), Field("none", shape=(0,)), FIELDS[-1]]
    points = [np.arange(3 * n, dtype=np.int16).reshape(n, 3) for n in (2, 0, 1, 5)]
    given = [{"points": points, "none": np.zeros((4, 0)), "task": [f'é"{n}', "", "a,b", "a,b"]} for n in range(3)]
    samples = Loader(refold.open(write_rlds(tmp_path, fields, given))).samples()
    assert samples[list(range(12))]["task"] == [task for episode in given for task in episode["task"]]
    np.testing.assert_equal([samples[n]["points"] for n in range(12)], points * 3)
    assert not reads


def test_a_mapped_column_that_is_cut_while_in_use_is_read_from_the_source(source, tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "_WORTH_MAPPING_BYTES", 1)
    loader = Loader(refold.open(source), recipe({"select": ["action", "task"]}), 8, cache=tmp_path)
    for file in tmp_path.glob("columns/*/*"):
        os.truncate(file, 0)
    with pytest.warns(RefoldWarning, match="cut short"):
        np.testing.assert_equal(list(loader), batches(source, {"select": ["action", "task"]}))


def test_a_later_run_fetches_no_frame_from_a_bucket_however_small_its_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "_WORTH_KEEPING_BYTES", 1 << 20)
    url = far.upload(write_numbered(tmp_path / "in", [5, 5]), "far://bucket/cached")
    first = batches(url, {"trim": {"start": 1}}, cache=tmp_path)
    dataset = refold.open(url)
    far.Far.reads.clear()
    np.testing.assert_equal(batches(dataset, {"trim": {"start": 1}}, cache=tmp_path), first)
    assert not far.Far.reads
    far.empty()


@pytest.mark.parametrize("rows_in_a_block", [1, 3, 99])
def test_a_table_is_filtered_in_blocks_of_rows(tmp_path, monkeypatch, rows_in_a_block):
    monkeypatch.setattr("refold.data.dataset._BLOCK_VALUES", rows_in_a_block)
    monkeypatch.setattr("refold.loader.episodes.Episodes._open", lambda *_: pytest.fail("a row was opened alone"))
    (tmp_path / "ages.csv").write_text("age\n1\n2\n3\n14\n5\n16\n17\n")
    (batch,) = batches(tmp_path / "ages.csv", {"filter": {"where": "age", "min": 10}}, shuffle=False)
    assert batch["age"].tolist() == [14, 16, 17]


def test_a_bucket_that_fails_is_not_taken_for_a_full_cache(source, tmp_path, monkeypatch):
    def fail(*_):
        raise ConnectionError("the bucket is gone")

    monkeypatch.setattr("refold.formats.rlds.seeking._IndexedColumn._bytes", fail)
    with pytest.raises(ConnectionError, match="gone"):
        Loader(refold.open(source), recipe({"select": "action"}), cache=tmp_path)


def test_a_photographs_pixels_do_not_depend_on_the_others_that_are_read_with_it(tmp_path):
    (folder := tmp_path / "photographs").mkdir()
    for n in range(3):
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (24, 32, 3), np.uint8)).save(folder / f"{n}.jpg")
    alone, cached = (Loader(refold.open(folder), recipe(RESIZE), cache=each).samples() for each in (False, tmp_path))
    for together in (alone, cached):
        np.testing.assert_equal(together[[0, 1, 2]]["image"], [alone[n]["image"] for n in range(3)])
