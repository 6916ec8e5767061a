import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "reach"


def run(script, *arguments):
    return subprocess.run([sys.executable, EXAMPLE / script, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_a_trained_policy_reaches_its_goals_in_a_new_process_and_only_with_its_recipe(cli, tmp_path):
    assert cli("demo", tmp_path / "demo").status == 0
    trained = run("train.py", tmp_path / "demo" / "reach", tmp_path)
    assert trained.returncode == 0, trained.stderr
    shutil.rmtree(tmp_path / "demo")

    driven = run("drive.py", tmp_path)
    assert (driven.returncode, "10 of 10" in driven.stdout) == (0, True), driven.stdout + driven.stderr

    # The same weights miss once the robot's recipe has drifted from the trainer's.
    saved = json.loads((tmp_path / "recipe.json").read_text())
    (state,) = saved["fitted"]["reach"]["states"].values()
    state["state"]["observation/goal"]["mean"][0] += 0.2
    (tmp_path / "recipe.json").write_text(json.dumps(saved))
    drifted = run("drive.py", tmp_path)
    assert (drifted.returncode, "\n0 of 10" in drifted.stdout) == (1, True), drifted.stdout + drifted.stderr
