"""What a robot's computer needs works without the calls that Windows lacks, and the rest says that it does not."""

import subprocess
import sys

import refold
from tests.support import write_rlds

PROGRAM = """
import os, sys
import numpy as np

sys.modules["fcntl"] = None
for name in ("pread", "preadv", "fork", "register_at_fork", "sched_getaffinity", "sched_getscheduler"):
    vars(os).pop(name, None)
import refold

recipe = refold.Recipe.load("fitted.json")
recipe.save("again.json")
inputs, trace = refold.Recipe.load("again.json").apply({"x": np.float32([3])})
print(inputs["x"].round(3), recipe.invert(inputs, trace)["x"].round(3))
for work in (lambda: refold.open("in")[0]["x"], lambda: refold.rewrite("rows.csv", "out")):
    try:
        work()
    except refold.UsageError as error:
        print(error)
"""


def test_a_recipe_works_and_a_dataset_is_refused_plainly(tmp_path):
    source = write_rlds(tmp_path / "in", [refold.Field("x", shape=(1,))], [{"x": [[1], [3]]}])
    refold.Recipe.from_dict([{"normalize": ["x"]}]).fit(refold.open(source)).save(tmp_path / "fitted.json")
    (tmp_path / "rows.csv").write_text("a\n1\n")
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    values, reading, writing = result.stdout.splitlines()
    assert values == "[1.] [3.]"
    assert "does not run on Windows" in reading and "does not run on Windows" in writing
    assert not (tmp_path / "out").exists()
