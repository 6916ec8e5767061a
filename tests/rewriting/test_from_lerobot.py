"""Steps on a LeRobot sample, checked against its own parquet files."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refold
from tests.support import assert_same_episodes, recipe
from tests.transforms.test_tokenize import TINY


@pytest.fixture(scope="module")
def source(samples):
    return samples / "data/lerobot/synth_image_v30"


def rows_of(folder):
    return pa.concat_tables(map(pq.read_table, sorted((folder / "data").rglob("*.parquet")))).to_pydict()


def load(folder, step):
    dataset = refold.open(folder)
    return next(iter(refold.Loader(dataset, recipe(step).fit(dataset), batch_size=36, shuffle=False)))


def test_a_single_id_loads_as_planned_and_comes_back(cli, source, tmp_path):
    step = {"column_codes": {"keys": ["next.done", "next.reward"]}}
    refold.rewrite(refold.open(source), tmp_path / "a", recipe=recipe(step))
    stored, live = load(tmp_path / "a", step), load(source, step)
    assert stored["next.done"].shape == (36, 1)
    np.testing.assert_equal(stored, live)
    assert "next.done exactly" in cli("invert", tmp_path / "a", tmp_path / "b").out
    assert refold.open(tmp_path / "b").schema["next.done"].dtype == "bool"
    assert rows_of(tmp_path / "b")["next.done"] == rows_of(source)["next.done"]


def test_a_tokenized_task_loads_and_comes_back(cli, source, tmp_path):
    words = sorted({word for episode in refold.open(source) for word in episode["task"][0].split()})
    vocab = {word: id for id, word in enumerate([*list(TINY["model"]["vocab"])[:4], *words])}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/tokenizer.json").write_text(json.dumps({**TINY, "model": {**TINY["model"], "vocab": vocab}}))
    options = {"keys": ["task"], "tokenizer": str(tmp_path / "tiny"), "padding": "max_length", "max_length": 16}
    step = {"tokenize": options}
    assert cli("run", source, tmp_path / "t", "-t", json.dumps(step)).status == 0
    stored = load(tmp_path / "t", step)
    assert stored["task"].shape == (36, 16)
    live = load(source, step)
    assert set(stored) == set(live)
    for key in ("task", "task_mask"):
        np.testing.assert_equal(stored[key], live[key])
    assert cli("invert", tmp_path / "t", tmp_path / "u").status == 0
    assert_same_episodes(list(refold.open(tmp_path / "u")), list(refold.open(source)))


@pytest.mark.parametrize(("step", "is_lossy"), [("crop: {box: [0, 0, 8, 8]}", True), ("flip: {}", False)])
def test_invert_says_what_stays_lost(cli, source, tmp_path, step, is_lossy):
    assert cli("run", source, tmp_path / "a", "-t", step).status == 0
    stayed = cli("invert", tmp_path / "a", tmp_path / "b").out.split("Stayed:")[1]
    assert "observation.images.front" in stayed if is_lossy else stayed.strip() == "nothing"


@pytest.mark.parametrize("method", ["mean_std", "min_max", "quantile"])
def test_normalize_agrees_with_numpy_on_the_pooled_rows(source, method):
    batch = load(source, {"normalize": {"keys": ["action", "observation.state"], "method": method}})
    for key in ("action", "observation.state"):
        rows = np.array(rows_of(source)[key], np.float64)
        low, high = np.quantile(rows, [0.01, 0.99] if method == "quantile" else [0, 1], axis=0)
        expected = (rows - rows.mean(0)) / rows.std(0) if method == "mean_std" else 2 * (rows - low) / (high - low) - 1
        np.testing.assert_allclose(batch[key], expected, atol=1e-6)


@pytest.mark.parametrize("to", ["parquet", "csv"])
def test_a_table_holds_every_frame(cli, source, tmp_path, to):
    refused = cli("run", source, tmp_path / "out", "--to", to)
    assert refused.status == 2
    assert "observation.images.front" in refused.err
    assert cli("run", source, tmp_path / "out", "--to", to, "--allow-loss").status == 0
    expected = rows_of(source)
    del expected["observation.images.front"]
    expected["task"] = [task for episode in refold.open(source) for task in episode["task"]]
    (file,) = (tmp_path / "out").glob(f"*.{to}")
    rows = pq.read_table(file).to_pylist() if to == "parquet" else list(csv.DictReader(file.read_text().splitlines()))
    parse = float if to == "parquet" else json.loads
    assert [row["task"] for row in rows] == expected.pop("task")
    for key, values in expected.items():
        names = [name for name in rows[0] if key in (name, name.rpartition(".")[0])]
        found = np.array([[parse(row[name]) for name in names] for row in rows], "float32")
        np.testing.assert_array_equal(found, np.array(values, "float32").reshape(36, -1), err_msg=key)
