"""These tests share one S3 server and one Ray cluster, so `make conformance` runs them all in one namespace."""

import os
import subprocess
import sys

import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import make_dataset
from scripts.services import RayCluster, S3Server, require_loopback_only

FIELDS = [
    Field("observation/image", "image", "uint8", (96, 128, 3), "jpeg"),
    Field("action", shape=(3,)),
    Field("language_instruction", "text", "string"),
]


@pytest.fixture(scope="session", autouse=True)
def s3():
    require_loopback_only()
    with S3Server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="session")
def cluster():
    with RayCluster() as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.environment.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    """A folder with `rlds`, in 12 shards of 2 episodes, and the same as `lerobot`."""
    folder, rng = tmp_path_factory.mktemp("sources"), np.random.default_rng(0)

    def episode(number):
        frames = 4 + number % 5
        images = rng.integers(0, 255, (frames, 12, 16, 3), np.uint8).repeat(8, 1).repeat(8, 2)
        texts = [f"task {number % 7}"] * frames
        return {"observation/image": images, "action": rng.normal(size=(frames, 3)), "language_instruction": texts}

    parts = [make_dataset(FIELDS, [episode(2 * n), episode(2 * n + 1)]) for n in range(12)]
    refold.rewrite(parts, folder / "rlds", to="rlds")
    refold.rewrite(folder / "rlds", folder / "lerobot", to="lerobot", fps=10)
    return folder


@pytest.fixture(scope="session")
def sources(s3, local):
    return s3.upload(local, "s3://data/sources")


@pytest.fixture
def dest(tmp_path):
    return f"s3://data/{tmp_path.name}/out"


@pytest.fixture
def command(tmp_path):
    """Starts `refold` as a process of its own. `finish` waits for it."""
    started = []

    def start(*arguments, **environment):
        variables = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        line = [sys.executable, "-m", "refold", *map(str, arguments)]
        process = subprocess.Popen(line, cwd=tmp_path, env=variables, **pipes)
        started.append(process)

        def finish(status=0):
            output = process.communicate(timeout=240)[0]
            assert process.returncode == status and "Traceback" not in output, output
            return output

        process.finish = finish
        return process

    yield start
    for process in started:
        process.kill()
