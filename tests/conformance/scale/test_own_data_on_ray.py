"""Data in memory, and a user's format, give on a cluster the bytes that they give locally."""

import refold
from tests.manual import ROOT
from tests.own_data import in_memory, write_session
from tests.support import contents


def test_data_in_memory(cluster, tmp_path):
    refold.rewrite(in_memory(), tmp_path / "here", to="rlds")
    refold.rewrite(in_memory(), tmp_path / "there", to="rlds", engine="ray", address=cluster.address)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_a_format_from_the_environment(cluster, command, tmp_path):
    write_session(tmp_path / "session.h5")
    plugins = str(ROOT / "examples/lab_format.py")
    for dest, flags in (("here", []), ("there", ["--engine", "ray", "--address", cluster.address])):
        command("run", "session.h5", dest, "--to", "lerobot", *flags, REFOLD_PLUGINS=plugins).finish()
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
