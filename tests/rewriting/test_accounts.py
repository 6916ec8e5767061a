"""The episodes and frames that come in are those that are written, dropped, skipped or left out."""

import json

import pytest

import refold
from refold.testing import make_dataset
from tests.formats.lerobot.damage import LINES, edit_list, write_recording
from tests.support import recipe

STEPS = ("filter: {episodes: [0], exclude: true}", "trim: {start: 1}")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Episode 1 is off the list, and the rows of episode 3 are gone."""
    folder = write_recording(tmp_path_factory.mktemp("source"), [2, 3, 5, 7, 11], "v2.1")
    edit_list(folder / LINES, lambda lines: [lines[0], *lines[2:]])
    (folder / "data/chunk-000/episode_000003.parquet").unlink()
    return folder


@pytest.mark.parametrize("to", ["lerobot", "rlds"])
def test_a_run_reconciles_them(cli, source, tmp_path, to):
    for _ in ("anew", "from refold.json"):
        result = cli("run", source, tmp_path, "--to", to, "--skip-bad", "-t", STEPS[0], "-t", STEPS[1])
        said = " ".join(result.out.split())
        assert "source 5 episodes (28 frames)" in said
        assert "episodes 2 kept (14 frames), 1 dropped, 1 skipped as bad, 1 left out by the reader" in said
        assert "frames 14 written, 4 dropped, 7 skipped as bad, 3 left out by the reader" in said
        assert "Left out by the reader: episode 1 in data/chunk-000/episode_000001.parquet" in said


def test_the_check_gives_the_same_counts(cli, source):
    counts = json.loads(cli("check", source, "--json").out)["counts"]
    assert {name: [*own.values()] for name, own in counts.items()} == {
        "read": [3, 18],
        "bad": [1, 7],
        "left_out": [1, 3],
    }
    assert "The source has 5 episodes (28 frames): 3 episodes (18 frames) read" in cli("check", source).out


def test_a_merge_adds_up_its_sources(source, tmp_path):
    summary = refold.rewrite([source, source], tmp_path, skip_bad=True)
    assert (summary.episodes_in, summary.frames_in, summary.frames_skipped, summary.frames_left_out) == (10, 56, 14, 6)


def test_other_formats_count_their_frames_too(tmp_path):
    dataset = make_dataset()
    summary = refold.rewrite(dataset, tmp_path / "rlds", recipe({"trim": {"start": 1}}), to="rlds")
    assert (summary.frames_in, summary.frames_dropped) == (sum(map(len, dataset)), len(dataset))
    (tmp_path / "table.csv").write_text("a\n1\n2\n3\n")
    summary = refold.rewrite(tmp_path / "table.csv", tmp_path / "csv", recipe({"filter": {"episodes": [0, 2]}}))
    assert (summary.episodes_in, summary.frames_in, summary.frames_dropped) == (3, 3, 1)
