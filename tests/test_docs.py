"""The manual's examples run, each page in a fresh folder that holds the demo data."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import refold.recipe.recipe
import refold.testing
from scripts.write_reference import PAGE, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.fixture(scope="module")
def demo(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "refold-demo"
    assert cli("demo", folder).status == 0
    return folder


def blocks_of(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, (name := FILE_NAME.match(text)) and name[1], text) for language, text in found]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if {"sh", "python"} & {block[0] for block in blocks_of(page)}], ids=lambda p: p.name
)
def test_the_examples_run(page, demo, tmp_path, request):
    if re.search(r"tokenizer\W+[\w-]+/[\w.-]+", "".join(text for kind, _, text in blocks_of(page) if kind != "text")):
        request.getfixturevalue("samples")  # It downloads a tokenizer, which a bare `make test` must not need.
    shutil.copytree(demo, tmp_path / "refold-demo")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = f"BLOCKS = {blocks_of(page)!r}\n{RUNNER}"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_reference_is_current_and_each_of_its_examples_is_a_step():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run `make docs`"
    examples = re.findall(r"^`(\w+:.*)`$", reference(), re.MULTILINE)
    assert len(examples) == reference().count("\n## ")
    for example in examples:
        refold.Recipe.from_dict([refold.recipe.files.parse_yaml(example)])


@pytest.mark.parametrize("module", [refold.recipe.recipe, refold.testing])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
