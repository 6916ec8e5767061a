"""The manual's examples run, each page in a fresh folder that holds the demo data."""

import doctest
import importlib
import re
import shutil

import pytest

import refold
from refold.recipe.files import parse_yaml
from scripts import write_api
from scripts.write_reference import PAGE, reference
from tests.manual import ROOT, blocks_of, run_examples
from tests.manual_inputs import INPUTS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IN_CONFORMANCE = ("scale.md", "tutorial.md")  # They need a bucket and a cluster, and lerobot.
RUNNABLE = [
    p for p in PAGES if {"sh", "python"} & {block[0] for block in blocks_of(p)} and p.name not in IN_CONFORMANCE
]
WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


@pytest.fixture(scope="module")
def demo(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "refold-demo"
    assert cli("demo", folder).status == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda p: p.name)
def test_the_examples_run(page, demo, tmp_path, request):
    if re.search(r"tokenizer\W+[\w-]+/[\w.-]+", "".join(text for kind, _, text in blocks_of(page) if kind != "text")):
        request.getfixturevalue("samples")  # It downloads a tokenizer, which a bare `make test` must not need.
    shutil.copytree(demo, tmp_path / "refold-demo")
    if page.name in INPUTS:
        INPUTS[page.name](tmp_path, request.getfixturevalue("samples") / "data")
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_reference_is_current_and_each_of_its_examples_is_a_step():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run `make docs`"
    examples = re.findall(r"^`(\w+:.*)`$", reference(), re.MULTILINE)
    assert len(examples) == reference().count("\n## ")
    for example in examples:
        refold.Recipe.from_dict([parse_yaml(example)])


def test_the_api_reference_is_current_and_every_public_name_has_a_docstring():
    assert write_api.without_docstring() == []
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.api(), "run `make docs`"


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs={"refold": refold})
    assert attempted and not failed
