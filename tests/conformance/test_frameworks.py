"""The loader with the real PyTorch and JAX, and its windows beside the real lerobot's."""

import os
import subprocess
from pathlib import Path

import pytest

import refold
from scripts.environments import ROOT, UV, cached, lerobot_python, run_offline
from tests.support import recipe, write_rlds


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Run a function of frameworks_side.py in lerobot's environment, with refold and JAX laid over it."""
    python, _ = lerobot_python("0.7.1")
    with cached("beside-lerobot", (ROOT / "pyproject.toml").read_text()) as (folder, is_new):
        if is_new:
            subprocess.run([UV, "venv", "-q", "--system-site-packages", "--python", python, folder], check=True)
            # The version of numpy that lerobot's compiled packages were installed for.
            numpy = subprocess.check_output([python, "-c", "import numpy; print(numpy.__version__)"], text=True)
            install = [UV, "pip", "install", "-q", "--compile-bytecode", "--python", folder / "bin/python"]
            subprocess.run([*install, "-r", ROOT / "pyproject.toml", "jax", f"numpy=={numpy.strip()}"], check=True)
    variables = {"PYTHONPATH": os.fspath(ROOT / "src"), "HF_HOME": str(tmp_path_factory.mktemp("hf"))}
    side = Path(__file__).with_name("frameworks_side.py")
    return lambda *arguments: run_offline(folder / "bin/python", side, *arguments, env=variables)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_pytorchs_data_loader_gives_the_loaders_batches(check, samples, tmp_path, start_method):
    check("data_loader", write_rlds(tmp_path), start_method)
    check("data_loader", samples / "data/lerobot/synth_multicam_depth_v30", start_method)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_processes_share_one_cache(check, tmp_path, start_method):
    check("shared_cache", write_rlds(tmp_path / "data"), tmp_path / "cache", start_method)


def test_jax_takes_batches_and_tensors_go_in(check, tmp_path):
    check("tensors", write_rlds(tmp_path))


@pytest.mark.parametrize("name", ["g1_av1_v30", "g1_two_files_v30", "synth_image_v30"])
def test_windows_equal_lerobots(check, samples, name):
    folder = samples / "data/lerobot" / name
    check("windows", folder, next(key for key, field in refold.open(folder).schema.items() if field.kind == "image"))


def test_windows_equal_lerobots_on_episodes_of_three_frames(check, samples, tmp_path):
    source = refold.open(samples / "data/lerobot/synth_image_v30")
    refold.rewrite(source, tmp_path, recipe({"trim": {"stop": 3}}))
    assert len(refold.open(tmp_path)[0]) == 3
    check("windows", tmp_path, next(key for key, field in source.schema.items() if field.kind == "image"))
