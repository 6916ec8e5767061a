"""Datasets whose numbers disagree with each other, made from the samples."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refold
from tests.numbered import edit_info, read_lines, write_lines

ROWS, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def copy(samples, tmp_path):
    def make(name, to="in"):
        shutil.copytree(samples / "data/lerobot" / name, tmp_path / to, copy_function=shutil.copyfile)
        for folder in (tmp_path / to).glob("**/"):
            folder.chmod(0o755)
        return tmp_path / to

    return make


def edit(name, change):
    return lambda folder: pq.write_table(change(pq.read_table(folder / name)), folder / name)


def change_column(name, pattern, change):
    def edited(table):
        for position, column in enumerate(table.column_names):
            if pattern in column and not column.startswith("stats/"):
                values = pa.array(change(table[column].to_numpy()), table[column].type)
                table = table.set_column(position, column, values)
        return table

    return edit(name, edited)


@pytest.mark.parametrize(
    ("damage", "finding", "stops_a_run"),
    [
        (change_column(EPISODES, "_timestamp", lambda times: times - [0, 0.5, 0]), "overlaps another episode's", True),
        (edit(ROWS, lambda rows: rows.take([1, 0, *range(2, len(rows))])), "rows are out of order", True),
        (
            change_column(EPISODES, "dataset_from_index", lambda starts: starts * 2),
            "`dataset_from_index`",
            False,
        ),
        (change_column(ROWS, "frame_index", lambda frames: frames * 2), "wrong `frame_index` from row 1", False),
        (change_column(ROWS, "timestamp", lambda times: times * 1.4), "clock drifts", False),
        (lambda d: shutil.copy(d / ROWS, d / ROWS.replace("file-000", "file-001")), "belongs to no episode", False),
        (edit("meta/tasks.parquet", lambda tasks: tasks.replace_schema_metadata()), "no pandas index", False),
    ],
)
def test_check_finds_it_and_a_copy_stops_or_mends_it(cli, copy, tmp_path, damage, finding, stops_a_run):
    source = copy("synth_multicam_depth_v30")
    assert finding not in cli("check", source, "--json").out
    damage(source)
    assert finding in cli("check", source, "--json").out
    assert cli("run", source, tmp_path / "out").status == stops_a_run
    assert stops_a_run or finding not in cli("check", tmp_path / "out", "--json").out


def test_texts_that_an_episode_only_lists_are_kept(cli, copy, tmp_path):
    source = copy("synth_image_v21")
    lines = read_lines(source / "meta/episodes.jsonl")
    lines[0]["tasks"].append("a paraphrase")
    write_lines(source / "meta/episodes.jsonl", lines)
    cli("run", source, tmp_path / "out")
    assert read_lines(tmp_path / "out/meta/episodes.jsonl")[0]["tasks"] == lines[0]["tasks"]


def test_a_merge_tells_of_all_that_it_takes_from_the_first_source_alone(cli, copy, tmp_path):
    first, second = (copy("synth_image_v21", name) for name in "ab")
    for start, folder in enumerate((first, second)):
        (folder / "meta/modality.json").write_text(json.dumps({"state": {"arm": {"start": start, "end": start + 2}}}))
        (folder / "meta/subtasks.txt").write_text(folder.name)
        (folder / "LICENSE").write_text(folder.name)
    edit_info(second, robot_type="another")
    refused = cli("run", first, second, tmp_path / "out")
    assert refused.status == 2 and "modality.json of b" in refused.err and "meta/subtasks.txt of b" in refused.err
    allowed = cli("run", first, second, tmp_path / "out", "--allow-loss")
    assert allowed.status == 0 and "LICENSE of b" in allowed.err and "b names another" in allowed.err


def test_subsampling_warns_that_the_last_frames_signals_may_go(cli, samples, tmp_path):
    result = cli("run", samples / "data/lerobot/synth_image_v30", tmp_path, "-t", "subsample: {every: 2}")
    assert "next.done" in result.err and "skipped frame" in result.err


def test_a_fault_is_told_each_time_its_episode_is_opened(copy):
    source = copy("synth_multicam_depth_v30")
    change_column(ROWS, "frame_index", lambda frames: frames * 2)(source)
    dataset = refold.open(source)
    for _ in range(2):
        with pytest.warns(refold.RefoldWarning, match="wrong `frame_index`"):
            dataset[0]
