import json
import os
import pty
import shlex
import subprocess
import sys

import pytest

import refold
from refold import Field
from tests.support import contents, write_rlds


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_rlds(tmp_path_factory.mktemp("cli") / "source")


def test_run_sums_up_what_it_did(cli, source, tmp_path):
    steps = ["filter: {length: {min: 4}}", "resize: {size: [8, 10]}", "rename: {action: command}", "drop: reward"]
    result = cli("run", source, tmp_path, *(word for step in [*steps, "random_flip"] for word in ("-t", step)))
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert "episodes 2 kept (9 frames), 1 dropped" in lines
    assert "observation/image image uint8 (24, 32, 3) png -> image uint8 (8, 10, 3) png" in lines
    assert {"command renamed from action", "reward removed", "Left for the loader: step 5 (random_flip)"} < set(lines)
    assert "3/3 episodes" in result.err and "observation/state" not in result.out


def test_a_terminal_gets_a_bar_with_rate_and_time_left(source, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "refold", "run", source, tmp_path]
    subprocess.run(command, stderr=theirs, stdout=subprocess.PIPE, check=True, env={**os.environ, "TERM": "xterm"})
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert all(part in shown for part in ("━", "100%", "/s", "left"))


def test_a_dry_run_writes_nothing_and_estimates_the_size(cli, source, tmp_path):
    result = cli("run", source, tmp_path / "out", "-t", "resize: {size: 8}", "--dry-run")
    assert all(part in result.out for part in ("(24, 32, 3)", "(8, 8, 3)", "about 3 of 3 kept", "time"))
    assert not (tmp_path / "out").exists()
    cli("run", source, tmp_path / "out", "-t", "resize: {size: 8}")
    real = sum(len(data) for name, data in contents(tmp_path / "out").items() if "tfrecord" in name)
    assert f"about {real / 1000:.1f} kB" in result.out


def test_inspect(cli, source):
    lines = [line.split() for line in cli("inspect", source).out.splitlines()]
    assert ["observation/depth", "depth", "uint16", "(24,", "32,", "1)", "png", "observation/image"] in lines
    facts = json.loads(cli("inspect", source, "--json").out)
    assert (facts["format"], facts["splits"]) == ("rlds", {"train": 3})
    assert facts["fields"]["action"] == {"kind": "array", "dtype": "float32", "shape": [7], "role": "action"}


def test_escape_codes_and_markup_in_data_are_printed_as_text(cli, tmp_path):
    result = cli("inspect", write_rlds(tmp_path, [Field("[bold]\x1b[2Jx\ny")]))
    assert r"[bold]\x1b[2Jx\ny" in result.out and "\x1b" not in result.out


def test_transforms_lists_and_explains(cli):
    assert "flip_channels" in cli("transforms").out
    explained = cli("transforms", "resize").out
    assert "size: list (required)" in explained and "stretch, pad, cover, contain (default stretch)" in explained
    assert "Did you mean 'resize'?" in cli("transforms", "rezise").err


@pytest.mark.slow
def test_the_demo_can_be_run_again_and_its_advice_works(cli, tmp_path):
    cli("demo", tmp_path)
    result = cli("demo", tmp_path)
    assert refold.open(tmp_path / "reach_small")[0]["observation/image"].shape[1:] == (128, 128, 3)
    advice = result.out.split("Try next:")[1].strip().splitlines()
    assert len(advice) >= 3
    for line in advice:
        assert cli(*shlex.split(line)[1:]).status == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-t", "resize: {sise: 8}"], "step 1 (resize): no option 'sise'. Did you mean 'size'?"),
        (["-t", "resize: {size: 8, keys: [observation/imge]}"], "Did you mean 'observation/image'?"),
        (["-t", "drop: steps/reward"], "Did you mean 'reward'?"),
        (["-t", "drop: observation"], "Did you mean 'observation/*'?"),
        (["-t", "resize: {size: 8, keys: action}"], "'action' is array float32 (7), and the step takes kind image"),
        (["-t", "resize: {size: [0, 8]}"], "greater than 0"),
        (["-t", "resize: {size: 20000}"], "100 megapixels"),
        (["-t", "resize: {size: 8, interpolation: lanczos}"], "'lanczos3'"),
        (["-t", "resize: {size: [8, 8]"], "not valid YAML"),
        (["-t", "resize:{size:8}"], "lacks a space"),
        (["-t", "resize"], "the option 'size' is required"),
        (["-t", "filter: {length: {mn: 3}}"], "no option 'mn' in 'length'. Did you mean 'min'?"),
        (["-t", "filter: {length: {min: 99}}"], "step 1 (filter): it keeps no episodes of the 3"),
        (["-t", "filter: {episodes: [3]}"], "positions go from 0 to 2"),
        (["-t", "select: episode/success"], "at least one field with a value per frame"),
        (["--split", "trian"], "Did you mean 'train'?"),
        (["--to", "rdls"], "Did you mean 'rlds'?"),
        (["--recipe", "nowhere.yaml"], "no recipe file"),
        (["--plugin", "no_such_module"], "cannot be imported"),
    ],
)
def test_a_bad_call_gets_one_line_and_writes_nothing(cli, source, tmp_path, flags, complaint):
    result = cli("run", source, tmp_path / "out", *flags)
    assert result.status == 2 and complaint in result.err.splitlines()[-1], result.err
    assert not (tmp_path / "out").exists()


def test_a_path_that_is_no_dataset(cli, source, tmp_path):
    assert "Did you mean 'source'?" in cli("inspect", source.with_name("sorce")).err
    assert "not a dataset" in cli("inspect", tmp_path).err


def test_help_and_import_load_nothing_heavy():
    code = "import sys, refold, refold.cli; print({'numpy', 'torch', 'tensorflow', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_an_installed_plugin_is_found_by_its_entry_point(source, tmp_path):
    (tmp_path / "own.py").write_text(
        "import refold\n@refold.register('negate')\nclass Negate(refold.FieldTransform):\n"
        "    def forward(self, value, field):\n        return -value\n"
    )
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text("[refold.plugins]\nown = own\n")
    command = [sys.executable, "-m", "refold", "run", source, tmp_path / "out", "-t", "negate: reward"]
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert (refold.open(tmp_path / "out")[0]["reward"] == -refold.open(source)[0]["reward"]).all()
