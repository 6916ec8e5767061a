"""Install refold as a new user does, outside the checkout, and use it."""

import json
import os
import subprocess

import pytest

from scripts.environments import CACHE, OFFLINE, ROOT, UV, find_python, lowest_python, make_venv, seaweedfs

# `make test` has run these with the newest versions. Each is here for the dependencies beside it.
USES_OF_DEPENDENCIES = [
    "test_frozen.py",  # numpy, pydantic, fastcrc
    "cli/test_commands.py",  # typer, rich, pyyaml
    "viewer/test_report.py::test_frames_are_shown_before_and_after_and_beside_their_twins",  # jinja2
    "formats/recordings/test_hdf5.py",  # h5py
    "formats/recordings/test_messages.py",  # rosbags, protobuf, lz4, av
    "media/test_pixels.py",  # simplejpeg, imagecodecs, pillow, cykooz.resizer
    "media/test_jpeg.py::test_what_libjpeg_only_warns_of_changes_no_pixel",  # simplejpeg
    "media/test_video_colours.py",  # av
    "storage/test_remote.py::test_any_reads_give_the_files_bytes",  # fsspec
    "formats/test_coco.py::test_a_flip_mirrors_every_kind_of_annotation_and_swaps_left_and_right",  # pycocotools
    "formats/test_hub.py",  # huggingface-hub
    "formats/lerobot/test_lerobot_writing.py::test_encode_sets_the_codec_and_its_key_frames",  # av, pyarrow
    "transforms/test_column_codes.py",  # pyarrow's CSV and Parquet
    "transforms/test_tokenize.py",  # tokenizers, ftfy
]


def run(*command, cwd, env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--quiet", "--python", UV.with_name("python"), "--out-dir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(("python", "origin"), [("3.10", "wheel"), ("3.13", "git")])
def test_a_fresh_install_runs_the_demo_and_resizes_real_data(python, origin, wheel, samples, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    requirement = wheel if origin == "wheel" else f"refold @ git+{ROOT.as_uri()}@{commit}"
    refold = make_venv(tmp_path / "venv", python, requirement).with_name("refold")
    assert "Try next" in run(refold, "demo", cwd=tmp_path)
    run(refold, "run", samples / "data/rlds/bridge_dataset", "small", "-t", "resize: {size: [32, 48]}", cwd=tmp_path)
    facts = json.loads(run(refold, "inspect", "small", "--json", cwd=tmp_path))
    assert facts["splits"] == {"train": 25, "val": 25}
    assert facts["fields"]["observation/image_0"]["shape"] == [32, 48, 3]
    lacking = [refold, "inspect", samples / "data/rlds-schemas/kitchen_sink_array_record"]
    assert "[array-record]" in subprocess.run(lacking, capture_output=True, text=True).stderr
    for extra, line in {"s3": ["inspect", "s3://bucket/data"], "ray": ["run", "small", "out", "--engine=ray"]}.items():
        offline = subprocess.run([OFFLINE, refold, *line], cwd=tmp_path, capture_output=True, text=True)
        assert f"[{extra}]" in offline.stderr


def test_it_resolves_beside_the_pins_of_openvla_and_octo(tmp_path):
    (tmp_path / "pins.txt").write_text("numpy==1.24.3\ntokenizers==0.19.1\n")
    sources = [ROOT / "pyproject.toml", "pins.txt", "--extra", "all", "--python", find_python("3.10")]
    assert "tokenizers==0.19.1" in run(UV, "pip", "compile", *sources, cwd=tmp_path)


def pytest_on_the_lowest_versions(*selection, wrapper=()):
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "REFOLD_CACHE": str(CACHE)}
    run(*wrapper, lowest_python(), "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection, cwd=ROOT, env=variables)


def test_the_lowest_versions_work_on_the_oldest_python(samples):
    # These need refold installed, a typer that imports rich late, and the fast path of a newer Pillow.
    left_out = "not (by_its_entry_point or load_nothing_heavy or go_together_unless)"
    pytest_on_the_lowest_versions(*(f"tests/{name}" for name in USES_OF_DEPENDENCIES), "-k", left_out)


def test_the_lowest_versions_of_the_cloud_clients_and_ray_work():
    seaweedfs()  # It cannot be installed once there is no network.
    tests = "(from_gcs_to_s3_and_back and rlds) or (local_engines_bytes and flags0) or (copy_alike and array_record)"
    needs_zarr = "--ignore=tests/conformance/scale/test_recordings.py"  # Its writer needs a newer Python.
    pytest_on_the_lowest_versions("tests/conformance/scale", needs_zarr, "-k", tests, wrapper=[OFFLINE])
