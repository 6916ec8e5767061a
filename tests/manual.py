"""Run the examples of a page of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w.-]+\.(?:yaml|py))\n")
# One process runs a page's blocks, so that its Python blocks share their names.
RUNNER = """
import pathlib, subprocess, sys
names = {"__name__": "__main__"}
sys.path.insert(0, "")
for language, file, text in BLOCKS:
    if file:
        pathlib.Path(file).write_text(text, encoding="utf-8")
    elif language == "python":
        exec(text, names)
    elif language == "sh":
        subprocess.run(["bash", "-euo", "pipefail", "-c", text], check=True)
"""


def blocks_of(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, (name := FILE_NAME.match(text)) and name[1], text) for language, text in found]


def run_examples(page, folder, python=None, variables=None):
    """Returns what they printed. With another `python`, its programs are on the path too, and there is no network."""
    programs = [str(Path(python or sys.executable).parent), *[str(folder)] * bool(python)]
    if python:  # refold is on its path, but is not installed there.
        Path(folder, "refold").write_text(f'#!/bin/sh\nexec {python} -m refold "$@"\n')
        Path(folder, "refold").chmod(0o755)
    environment = {**os.environ, **(variables or {}), "PATH": os.pathsep.join([*programs, os.environ["PATH"]])}
    script = f"BLOCKS = {blocks_of(page)!r}\n{RUNNER}"
    command = [ROOT / "scripts/offline", python] if python else [sys.executable]
    done = subprocess.run([*command, "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr
