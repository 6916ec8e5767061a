"""The check on a dataset behind a URL. fsspec's file system in memory stands for the bucket."""

import json

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from refold.check.findings import Finding
from refold.viewer.report import Report
from tests.check.planting import findings, sound_splits, write
from tests.numbered import FRONT, write_numbered
from tests.viewer.test_report import snapshot_of


@pytest.fixture
def upload(tmp_path):
    def put(folder):
        MemoryFileSystem().put(str(folder), f"/{tmp_path.name}/{folder.name}", recursive=True)
        return f"memory://{tmp_path.name}/{folder.name}"

    yield put
    MemoryFileSystem().rm(f"/{tmp_path.name}", recursive=True)


def test_rlds_gives_the_findings_of_its_local_copy(cli, tmp_path, upload):
    splits = sound_splits()
    splits["train"][4]["action"][2, 0] = np.nan
    source = write(tmp_path / "source", splits)
    (source / "dataset_statistics.json").write_text(json.dumps({"action": {"max": [9, 9, 9]}}))
    found = findings(cli, upload(source), "--html", tmp_path / "report.html")
    assert [finding["code"] for finding in found] == ["not-finite", "stale-statistics"]
    assert found == findings(cli, source)
    assert snapshot_of((tmp_path / "report.html").read_text("utf-8"))["episodes"]["4"]["pictures"]


def test_lerobot_gives_the_findings_of_its_local_copy(cli, tmp_path, upload):
    source = write_numbered(tmp_path / "source", [4, 5, 3], version="v2.1")
    (source / f"videos/chunk-000/{FRONT}/episode_000001.mp4").unlink()
    found = findings(cli, upload(source))
    assert (found[0]["code"], found[0]["episode"]) == ("unreadable", 1)
    assert found == findings(cli, source)


def test_failing_storage_stops_the_check_and_is_not_blamed_on_the_episodes(cli, tmp_path, upload, monkeypatch):
    url = upload(write_numbered(tmp_path / "source", [4, 5, 3], version="v2.1"))
    cat_file = MemoryFileSystem.cat_file

    def failing(self, path, *arguments, **options):
        if path.endswith("episode_000001.mp4"):
            raise ConnectionResetError("connection reset")
        return cat_file(self, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", failing)
    result = cli("check", url)
    assert (result.status, result.out) == (1, "")
    assert "connection reset" in result.err


def test_the_page_holds_no_password_of_the_sources_url(tmp_path):
    Report().write(
        Finding("unreadable", "It is damaged."), "ftp://me:hunter2@host/reach?token=abc123", tmp_path / "r.html"
    )
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "ftp://host/reach" in page and "hunter2" not in page and "abc123" not in page
