import sys
import types

import pytest

import refold
from refold.recipe.presets import POLICIES
from tests.presets.stand_ins import tokenizer_for
from tests.support import write_rlds


@pytest.mark.parametrize("name", [*POLICIES, "oxe/kuka"])
def test_a_printed_copy_is_the_preset(name, cli, tokenizer, tmp_path):
    own = tokenizer_for(name, tokenizer)
    printed = cli("presets", name, *(["--tokenizer", own] if own else [])).out
    (tmp_path / "copy.yaml").write_text(printed)
    assert refold.Recipe.load(tmp_path / "copy.yaml") == refold.Recipe.load(name, tokenizer=own)
    assert "# It reproduces" in printed
    assert "# It leaves to" in printed


def test_the_enlarging_that_a_policy_needs_draws_no_warning(cli, tmp_path):
    done = cli("run", write_rlds(tmp_path / "in"), tmp_path / "out", "--recipe", "gr00t")
    assert (done.status, "enlarged" in done.err) == (0, False), done.err


def test_the_lists(cli):
    assert [line.split()[0] for line in cli("presets").out.splitlines()[: len(POLICIES) + 1]] == [
        *POLICIES,
        "oxe/DATASET",
    ]
    assert "only the successful episodes" in cli("presets", "oxe").out


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("opnvla", "Did you mean 'openvla'?"),
        ("groot", "Did you mean 'gr00t'?"),
        ("PI0", "Did you mean 'pi0'?"),
        ("kuka", "Did you mean 'oxe/kuka'?"),
        ("oxe/fractal", "Did you mean 'oxe/fractal20220817_data'?"),
        ("oxe/brigde", "Did you mean 'oxe/bridge'?"),
        ("oxe/zzz", "refold presets oxe"),
        ("zzz", "or give the path of a recipe file"),
        ("pi0.yaml", "For the preset, write only 'pi0'"),
        ("oxe/../pi0", "no recipe file"),
    ],
)
def test_a_wrong_name_gets_a_suggestion(given, complaint, cli, tmp_path):
    done = cli("run", write_rlds(tmp_path / "in"), tmp_path / "out", "--recipe", given)
    assert (done.status, complaint in done.err) == (2, True), done.err


def test_a_file_comes_before_a_preset_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pi0").write_text("- lowercase: task")
    (tmp_path / "gr00t").mkdir()
    assert len(refold.Recipe.load("pi0").transforms) == 1
    assert refold.Recipe.load("gr00t").transforms[0].step_name == "choose"


def test_a_tokenizer_that_would_go_unused_is_refused(cli, tmp_path):
    assert "no tokenizer to replace" in cli("presets", "gr00t", "--tokenizer", "x").err
    (tmp_path / "own.yaml").write_text("- lowercase: task")
    with pytest.raises(refold.UsageError, match="is for presets"):
        refold.Recipe.load(tmp_path / "own.yaml", tokenizer="x")


def test_a_gated_tokenizer_is_named_with_the_remedy(cli, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("401: this model is gated")

    utils = types.SimpleNamespace(EntryNotFoundError=FileNotFoundError)
    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=refuse, utils=utils))
    done = cli("fit", write_rlds(tmp_path / "in"), "--recipe", "pi0", "--out", tmp_path / "fitted.json")
    assert done.status == 2
    assert "google/paligemma-3b-pt-224" in done.err
    assert "refold presets NAME --tokenizer OTHER" in done.err
