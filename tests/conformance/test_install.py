"""Install refold as a new user does, outside the checkout, and use it."""

import json
import subprocess

import pytest

from scripts.environments import OFFLINE, ROOT, UV, make_venv


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--quiet", "--python", UV.with_name("python"), "--out-dir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("python", ["3.10", "3.13"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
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


def test_the_tests_pass_on_the_oldest_python_and_numpy(wheel, samples, tmp_path):
    requirements = [f"{wheel}[all]", "numpy==1.26.*", "--group", f"{ROOT / 'pyproject.toml'}:dev"]
    python = make_venv(tmp_path / "venv", "3.10", *requirements)
    run(python, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", cwd=ROOT)
