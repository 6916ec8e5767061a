"""The real Hub client, against a stand-in on the loopback of a network namespace of its own."""

import json
import sys
from pathlib import Path

import pytest

from scripts.environments import run_offline
from tests.numbered import assert_holds, runs, write_numbered


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    write_numbered(root / "served/lab/cubes/arm", [3, 4])
    write_numbered(root / "served/lab/whole", [2, 5], version="v2.1")
    commands = {
        "run": ["run", "hf://datasets/lab/whole", root / "out", "--to", "lerobot"],
        "again": ["inspect", "hf://datasets/lab/whole", "--json"],
        "folder": ["inspect", "hf://datasets/lab/cubes@main/arm", "--json"],
        "no dataset": ["inspect", "hf://datasets/lab/other"],
        "no revision": ["inspect", "hf://datasets/lab/whole@v9"],
        "misspelt": ["inspect", "hf://lab/whole"],
    }
    script = Path(__file__).with_name("hub_stand_in.py")
    return root, json.loads(run_offline(sys.executable, script, root, json.dumps(commands, default=str)))


def test_a_dataset_on_the_hub_is_a_source_and_is_fetched_once(answers):
    root, results = answers
    assert results["run"]["status"] == 0 and results["run"]["downloads"] == 7, results["run"]
    assert_holds(root / "out", runs([2, 5]))
    assert results["again"]["downloads"] == 0 and json.loads(results["again"]["out"])["name"] == "whole"
    assert json.loads(results["folder"]["out"])["splits"] == {"train": 2}


@pytest.mark.parametrize(
    ("name", "message"),
    [("no dataset", "HF_TOKEN"), ("no revision", "no such revision"), ("misspelt", "hf://datasets/OWNER/NAME")],
)
def test_a_wrong_address_is_explained(answers, name, message):
    assert answers[1][name]["status"] == 2 and message in answers[1][name]["err"]
