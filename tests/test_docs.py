"""The manual's examples run, each page in a fresh folder that holds the demo data."""

import doctest
import re
import shutil

import pytest

import refold.recipe.recipe
import refold.testing
from scripts.write_reference import PAGE, reference
from tests.manual import ROOT, blocks_of, run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Those of scale.md need a bucket and a cluster, and run in conformance/scale.
RUNNABLE = [p for p in PAGES if {"sh", "python"} & {block[0] for block in blocks_of(p)} and p.name != "scale.md"]


@pytest.fixture(scope="module")
def demo(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "refold-demo"
    assert cli("demo", folder).status == 0
    return folder


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda p: p.name)
def test_the_examples_run(page, demo, tmp_path, request):
    if re.search(r"tokenizer\W+[\w-]+/[\w.-]+", "".join(text for kind, _, text in blocks_of(page) if kind != "text")):
        request.getfixturevalue("samples")  # It downloads a tokenizer, which a bare `make test` must not need.
    shutil.copytree(demo, tmp_path / "refold-demo")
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
        refold.Recipe.from_dict([refold.recipe.files.parse_yaml(example)])


@pytest.mark.parametrize("module", [refold.recipe.recipe, refold.testing])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
