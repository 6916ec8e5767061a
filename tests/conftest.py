import contextlib
import io
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from refold.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _indexes_of_their_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def samples():
    """The folder that REFOLD_SAMPLES names. It holds `data/` and `vectors/`."""
    if not os.environ.get("REFOLD_SAMPLES"):
        pytest.skip("REFOLD_SAMPLES is not set")
    folder = Path(os.environ["REFOLD_SAMPLES"]).resolve()
    assert (folder / "data").is_dir(), f"REFOLD_SAMPLES is {folder}, which has no data folder"
    return folder


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def cli():
    """Run the command in this process. An error that would be a traceback fails the test."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("REFOLD_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"REFOLD_NO_SKIPS is set, but it skipped: {report.longrepr}"
    return report
