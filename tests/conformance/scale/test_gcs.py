"""`gs://` through the real client. Google's server cannot be run, so an emulator stands in."""

import sys

import gcsfs
import pytest

from scripts.services import free_port, kill, start, wait_for
from tests.support import contents


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("gcs"), free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=data"]
    server = start([sys.executable, "-u", "-m", "gcp_storage_emulator", "start", *flags], folder / "log", cwd=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        client = gcsfs.core.GCSFileSystem(token="anon", use_listings_cache=False)
        wait_for(lambda: client.exists("data"), "the emulator")
        yield client
    kill(server)


@pytest.mark.parametrize("source", ["rlds", "lerobot"])
def test_from_gcs_to_s3_and_back(s3, gcs, command, local, dest, tmp_path, source):
    gcs.pipe({f"data/{source}/{name}": data for name, data in contents(local / source).items()})
    gcs.pipe_file(f"data/{source}/meta_$folder$", b"")
    command("run", local / source, "out").finish()
    command("run", f"gs://data/{source}", dest, "--anonymous").finish()
    assert s3.contents(dest) == contents(tmp_path / "out")
    command("run", "out", "twice").finish()
    command("run", dest, f"gcs://data/back/{source}").finish()
    found = {name.removeprefix(f"data/back/{source}/"): gcs.cat_file(name) for name in gcs.find(f"data/back/{source}")}
    assert found == contents(tmp_path / "twice")


def test_a_missing_bucket(gcs, command):
    assert "no such bucket" in command("inspect", "gs://nowhere/data", "--anonymous").finish(2)
